//! Compiles parsed CEL to a tree with resolved names, so that an unknown name fails at startup.

use cel::common::ast::{self, EntryExpr, IdedExpr, LiteralValue, operators as op};
use regex::Regex;
use rust_decimal::Decimal;

use super::Var;
use super::functions::{self, Function};
use super::operators::Operator;

#[derive(Debug)]
pub enum ExprNode {
    Null,
    Bool(bool),
    Int(i64),
    Decimal(Decimal),
    Text(Box<str>),
    Var(Var),
    /// A comprehension's variable, by its index on the stack.
    Local(usize),
    Field(Box<ExprNode>, Box<ExprNode>),
    OptionalField(Box<ExprNode>, Box<ExprNode>),
    Has(Box<ExprNode>, Box<str>),
    List(Vec<Item>),
    Map(Vec<(ExprNode, Item)>),
    If(Box<[ExprNode; 3]>),
    /// `&&` when the short-circuit value is false, `||` when it is true.
    Logic(bool, Box<[ExprNode; 2]>),
    /// A comprehension continues unless its condition evaluates to `false`.
    NotFalse(Box<ExprNode>),
    Binary(Operator, Box<[ExprNode; 2]>),
    Call(&'static Function, Vec<ExprNode>),
    /// The second operand is evaluated only if the first has no value, so an unused fallback cannot fail.
    Fallback(Fallback, Box<[ExprNode; 2]>),
    Matches(Box<ExprNode>, Regex),
    Contact(Box<ExprNode>),
    Loop(Box<Loop>),
    /// `accumulator + [item]`, done in place so that `map` and `filter` stay linear.
    Push(usize, Box<ExprNode>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fallback {
    /// The result is still optional.
    Or,
    OrValue,
    /// Null counts as no value.
    Coalesce,
}

#[derive(Debug)]
pub struct Item {
    pub value: ExprNode,
    /// Written with `?`: omitted when it has no value.
    pub optional: bool,
}

#[derive(Debug)]
pub struct Loop {
    pub range: ExprNode,
    pub initial_value: ExprNode,
    pub condition: ExprNode,
    pub step: ExprNode,
    pub result: ExprNode,
}

pub fn compile_expression(text: &str) -> Result<(ExprNode, Vec<Var>), String> {
    let mut compiler = Compiler::default();
    let root = compiler.compile_node(&parse_text(text)?)?;
    Ok((root, compiler.used_variables))
}

pub fn parse_text(text: &str) -> Result<IdedExpr, String> {
    let parser = cel::parser::Parser::new().enable_optional_syntax(true).max_recursion_depth(48);
    parser.parse(text).map_err(|errors| match errors.errors.first() {
        Some(error) => format!("bad expression at column {}: {}", error.pos.1, error.msg),
        None => "bad expression".into(),
    })
}

#[derive(Default)]
struct Compiler {
    locals: Vec<String>,
    used_variables: Vec<Var>,
}

type CompileResult<T = ExprNode> = Result<T, String>;

impl Compiler {
    fn compile_node(&mut self, expr: &IdedExpr) -> CompileResult {
        Ok(match &expr.expr {
            ast::Expr::Literal(literal) => self::compile_literal(literal)?,
            ast::Expr::Ident(name) => self.resolve_name(name)?,
            ast::Expr::Select(select) => {
                let receiver = self.compile_boxed_node(&select.operand)?;
                let field = select.field.as_str().into();
                if select.test {
                    ExprNode::Has(receiver, field)
                } else {
                    ExprNode::Field(receiver, ExprNode::Text(field).into())
                }
            }
            ast::Expr::List(list) => {
                let items = list.elements.iter().enumerate();
                let items = items.map(|(index, item)| {
                    self.compile_item(item, list.optional_indices.contains(&index))
                });
                ExprNode::List(items.collect::<CompileResult<_>>()?)
            }
            ast::Expr::Map(map) => {
                let entries = map.entries.iter().map(|entry| self.compile_map_entry(&entry.expr));
                ExprNode::Map(entries.collect::<CompileResult<_>>()?)
            }
            ast::Expr::Call(call) => {
                let args: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
                self.compile_call(&call.func_name, &args)?
            }
            ast::Expr::Comprehension(comprehension) if comprehension.iter_var2.is_none() => {
                self.compile_comprehension(comprehension)?
            }
            _ => return Err("messages and two-variable loops are not supported; use a map".into()),
        })
    }

    fn compile_boxed_node(&mut self, expr: &IdedExpr) -> CompileResult<Box<ExprNode>> {
        self.compile_node(expr).map(Box::new)
    }

    fn compile_operands(
        &mut self,
        left: &IdedExpr,
        right: &IdedExpr,
    ) -> CompileResult<Box<[ExprNode; 2]>> {
        Ok(Box::new([self.compile_node(left)?, self.compile_node(right)?]))
    }

    fn compile_item(&mut self, value: &IdedExpr, optional: bool) -> CompileResult<Item> {
        Ok(Item { value: self.compile_node(value)?, optional })
    }

    fn compile_map_entry(&mut self, entry: &EntryExpr) -> CompileResult<(ExprNode, Item)> {
        let EntryExpr::MapEntry(entry) = entry else {
            return Err("write a map's keys in quotes".into());
        };
        Ok((self.compile_node(&entry.key)?, self.compile_item(&entry.value, entry.optional)?))
    }

    fn resolve_name(&mut self, name: &str) -> CompileResult {
        if let Some(slot) = self.locals.iter().rposition(|local| local == name) {
            return Ok(ExprNode::Local(slot));
        }
        let variables = [
            Var::Event,
            Var::Request,
            Var::Headers,
            Var::Hook,
            Var::Delta,
            Var::Total,
            Var::Answer,
        ];
        let var = variables.into_iter().find(|var| var.name() == name).ok_or_else(|| {
            format!("unknown name `{name}`; write a field as `event.{name}`, and text in quotes")
        })?;
        self.used_variables.push(var);
        Ok(ExprNode::Var(var))
    }

    fn compile_comprehension(&mut self, comprehension: &ast::ComprehensionExpr) -> CompileResult {
        let range = self.compile_node(&comprehension.iter_range)?;
        let initial_value = self.compile_node(&comprehension.accu_init)?;
        self.locals.extend([comprehension.accu_var.clone(), comprehension.iter_var.clone()]);
        let condition = self.compile_node(&comprehension.loop_cond)?;
        let step = self.compile_node(&comprehension.loop_step)?;
        let result = self.compile_node(&comprehension.result)?;
        self.locals.truncate(self.locals.len() - 2);
        Ok(ExprNode::Loop(Box::new(Loop { range, initial_value, condition, step, result })))
    }

    fn compile_call(&mut self, name: &str, args: &[&IdedExpr]) -> CompileResult {
        Ok(match (name, args) {
            (op::CONDITIONAL, [condition, if_true, if_false]) => ExprNode::If(Box::new([
                self.compile_node(condition)?,
                self.compile_node(if_true)?,
                self.compile_node(if_false)?,
            ])),
            (op::LOGICAL_AND, [a, b]) => ExprNode::Logic(false, self.compile_operands(a, b)?),
            (op::LOGICAL_OR, [a, b]) => ExprNode::Logic(true, self.compile_operands(a, b)?),
            (op::NOT_STRICTLY_FALSE, [a]) => ExprNode::NotFalse(self.compile_boxed_node(a)?),
            (op::INDEX, [receiver, key]) => {
                ExprNode::Field(self.compile_boxed_node(receiver)?, self.compile_boxed_node(key)?)
            }
            (op::OPT_INDEX | op::OPT_SELECT, [receiver, key]) => ExprNode::OptionalField(
                self.compile_boxed_node(receiver)?,
                self.compile_boxed_node(key)?,
            ),
            ("or", [a, b]) => ExprNode::Fallback(Fallback::Or, self.compile_operands(a, b)?),
            ("orValue", [a, b]) => {
                ExprNode::Fallback(Fallback::OrValue, self.compile_operands(a, b)?)
            }
            ("coalesce", [a, b]) => {
                ExprNode::Fallback(Fallback::Coalesce, self.compile_operands(a, b)?)
            }
            ("contact", [key]) => {
                self.used_variables.push(Var::Contact);
                ExprNode::Contact(self.compile_boxed_node(key)?)
            }
            ("matches", [text, pattern]) => {
                let ExprNode::Text(pattern) = self.compile_node(pattern)? else {
                    return Err("the pattern of `matches` must be written out in quotes".into());
                };
                let pattern = Regex::new(&pattern).map_err(|error| error.to_string())?;
                ExprNode::Matches(self.compile_boxed_node(text)?, pattern)
            }
            (_, [a, b]) if let Some(operator) = Operator::from_name(name) => {
                self.compile_binary_operation(operator, a, b)?
            }
            _ => {
                let function = functions::find_function(name, args.len())?;
                ExprNode::Call(
                    function,
                    args.iter().map(|arg| self.compile_node(arg)).collect::<CompileResult<_>>()?,
                )
            }
        })
    }

    fn compile_binary_operation(
        &mut self,
        operator: Operator,
        left: &IdedExpr,
        right: &IdedExpr,
    ) -> CompileResult {
        Ok(match (operator, self.compile_node(left)?, self.compile_node(right)?) {
            (Operator::Add, ExprNode::Local(slot), ExprNode::List(mut items))
                if self.locals[slot].starts_with('@') && items.len() == 1 =>
            {
                ExprNode::Push(slot, Box::new(items.remove(0).value))
            }
            (_, left, right) => ExprNode::Binary(operator, Box::new([left, right])),
        })
    }
}

fn compile_literal(literal: &LiteralValue) -> CompileResult {
    Ok(match literal {
        LiteralValue::Null => ExprNode::Null,
        LiteralValue::Boolean(value) => ExprNode::Bool(**value),
        LiteralValue::Int(value) => ExprNode::Int(**value),
        LiteralValue::UInt(value) => ExprNode::Decimal((**value).into()),
        LiteralValue::String(text) => ExprNode::Text((**text).into()),
        // The shortest text that round-trips to the same float is the source literal, up to 15 digits.
        LiteralValue::Double(value) => match Decimal::from_str_exact(&value.to_string()) {
            Ok(mut number) if number.mantissa().abs() < 10i128.pow(15) => {
                // Keeping a fraction digit makes `x / 100.0` divide as decimals do.
                number.rescale(number.scale().max(1));
                ExprNode::Decimal(number)
            }
            _ => return Err("write a number this long as decimal(\"…\")".into()),
        },
        LiteralValue::Bytes(_) => return Err("bytes are not supported; use text".into()),
    })
}
