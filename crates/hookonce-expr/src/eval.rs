//! Evaluates a compiled expression within a budget of `STEPS_MAX` steps.

use std::rc::Rc;

use super::compile::{ExprNode, Fallback, Item, Loop};
use super::{EvalError, EvalResult, Scope, Value, fail_evaluation};

/// One step is one operation, or a few bytes or elements that an operation handles.
pub const STEPS_MAX: usize = 2_000_000;

pub fn evaluate_tree<'a>(root: &'a ExprNode, scope: &'a dyn Scope) -> EvalResult<'a> {
    let mut evaluator = Evaluator { scope, locals: Vec::new(), remaining_steps: STEPS_MAX };
    let value = evaluator.evaluate_node(root)?;
    // A list can reference one large value many times, a cost that would otherwise fall on the caller.
    evaluator.charge_value_cost(&value)?;
    Ok(value)
}

struct Evaluator<'a> {
    scope: &'a dyn Scope,
    locals: Vec<Value<'a>>,
    remaining_steps: usize,
}

impl<'a> Evaluator<'a> {
    fn charge_steps(&mut self, steps: usize) -> Result<(), EvalError> {
        let remaining = self.remaining_steps.checked_sub(steps);
        self.remaining_steps = remaining.unwrap_or(0);
        remaining.map(drop).ok_or(EvalError::CostLimitExceeded)
    }

    /// Charges the steps for reading all of `value`.
    fn charge_value_cost(&mut self, value: &Value) -> Result<(), EvalError> {
        match value {
            Value::Text(text) => self.charge_steps(1 + text.len() / 16),
            Value::Json(json) => self.charge_steps(1 + json.as_raw_text().len() / 16),
            Value::List(items) => items.iter().try_for_each(|item| self.charge_value_cost(item)),
            Value::Map(entries) => {
                entries.iter().try_for_each(|(_, value)| self.charge_value_cost(value))
            }
            Value::Optional(Some(value)) => self.charge_value_cost(value),
            _ => self.charge_steps(1),
        }
    }

    fn evaluate_operand(&mut self, node: &'a ExprNode) -> EvalResult<'a> {
        let value = self.evaluate_node(node)?;
        self.charge_value_cost(&value)?;
        Ok(value)
    }

    fn evaluate_node(&mut self, node: &'a ExprNode) -> EvalResult<'a> {
        self.charge_steps(1)?;
        Ok(match node {
            ExprNode::Null => Value::Null,
            ExprNode::Bool(value) => Value::Bool(*value),
            ExprNode::Int(value) => Value::Int(*value),
            ExprNode::Decimal(value) => Value::Decimal(*value),
            ExprNode::Text(text) => Value::from(&**text),
            ExprNode::Var(var) => self
                .scope
                .get_variable(*var)
                .ok_or_else(|| EvalError::Missing(var.name().into()))?,
            ExprNode::Local(slot) => self.read_local(*slot)?,
            ExprNode::Field(receiver, key) => self.evaluate_field(receiver, key, false)?,
            ExprNode::OptionalField(receiver, key) => self.evaluate_field(receiver, key, true)?,
            ExprNode::Has(receiver, name) => {
                let receiver = self.evaluate_node(receiver)?;
                Value::Bool(
                    self.select_field(receiver, &Value::from(&**name), true)?
                        .into_option()
                        .is_some(),
                )
            }
            ExprNode::List(items) => {
                let items = items.iter().filter_map(|item| self.evaluate_item(item).transpose());
                Value::List(Rc::new(items.collect::<Result<_, _>>()?))
            }
            ExprNode::Map(entries) => self.evaluate_map(entries)?,
            ExprNode::If(parts) => {
                let branch = if self.evaluate_node(&parts[0])?.to_bool()? { 1 } else { 2 };
                self.evaluate_node(&parts[branch])?
            }
            ExprNode::Logic(short_circuit_value, operands) => {
                self.evaluate_logical_operation(*short_circuit_value, operands)?
            }
            ExprNode::NotFalse(condition) => {
                Value::Bool(!matches!(self.evaluate_node(condition), Ok(Value::Bool(false))))
            }
            ExprNode::Binary(operator, operands) => operator.apply_to_operands(
                self.evaluate_operand(&operands[0])?,
                self.evaluate_operand(&operands[1])?,
            )?,
            ExprNode::Call(function, args) => {
                let args = args.iter().map(|arg| self.evaluate_operand(arg));
                (function.implementation)(&args.collect::<Result<smallvec::SmallVec<_, 3>, _>>()?)?
            }
            ExprNode::Fallback(kind, operands) => self.evaluate_fallback(*kind, operands)?,
            ExprNode::Matches(text, pattern) => {
                Value::Bool(pattern.is_match(self.evaluate_operand(text)?.to_str()?))
            }
            ExprNode::Contact(key) => {
                let key = self.evaluate_operand(key)?.to_key()?;
                self.scope.get_contact(&key).unwrap_or_else(|| Value::from_entries([]))
            }
            ExprNode::Loop(comprehension) => self.evaluate_comprehension(comprehension)?,
            ExprNode::Push(slot, item) => {
                let item = self.evaluate_node(item)?;
                let mut list = std::mem::replace(&mut self.locals[*slot], Value::Null);
                if let Value::List(items) = &mut list {
                    Rc::make_mut(items).push(item);
                }
                list
            }
        })
    }

    fn read_local(&mut self, slot: usize) -> EvalResult<'a> {
        let value = self.locals[slot].clone();
        if matches!(value, Value::Text(_)) {
            self.charge_value_cost(&value)?;
        }
        Ok(value)
    }

    fn evaluate_field(
        &mut self,
        receiver: &'a ExprNode,
        key: &'a ExprNode,
        optional: bool,
    ) -> EvalResult<'a> {
        let receiver = self.evaluate_node(receiver)?;
        let key = self.evaluate_node(key)?;
        self.select_field(receiver, &key, optional)
    }

    /// Once a path has a `?`, the rest of it is optional too.
    fn select_field(&mut self, receiver: Value<'a>, key: &Value, optional: bool) -> EvalResult<'a> {
        let optional = optional || matches!(receiver, Value::Optional(_));
        let found = match receiver.into_option() {
            None => None,
            Some(Value::Null) if optional => None,
            // PHP writes an empty map as `[]`.
            Some(list) if optional && list.is_list() && list.count_elements() == 0 => None,
            Some(receiver) => {
                self.charge_steps(if receiver.is_map() {
                    receiver.count_elements() / 4
                } else {
                    0
                })?;
                receiver.get_element(key)?
            }
        };
        if let Some(text @ Value::Text(_)) = &found {
            self.charge_value_cost(text)?;
        }
        match found {
            _ if optional => Ok(Value::Optional(found.map(Rc::new))),
            Some(value) => Ok(value),
            None => Err(EvalError::Missing(key.to_text()?.chars().take(64).collect())),
        }
    }

    fn evaluate_item(&mut self, item: &'a Item) -> Result<Option<Value<'a>>, EvalError> {
        let value = self.evaluate_node(&item.value)?;
        Ok(if item.optional { value.into_option() } else { Some(value) })
    }

    fn evaluate_map(&mut self, entries: &'a [(ExprNode, Item)]) -> EvalResult<'a> {
        let mut map = Vec::with_capacity(entries.len());
        for (key, item) in entries {
            let key = self.evaluate_node(key)?.to_text()?;
            if map.iter().any(|(earlier, _)| *earlier == key) {
                return fail_evaluation("a map has the same key twice");
            }
            map.extend(self.evaluate_item(item)?.map(|value| (key, value)));
        }
        Ok(Value::Map(Rc::new(map)))
    }

    fn evaluate_fallback(
        &mut self,
        kind: Fallback,
        [first, second]: &'a [ExprNode; 2],
    ) -> EvalResult<'a> {
        let first = self.evaluate_node(first)?;
        match (first.clone().into_option(), kind) {
            (None, _) | (Some(Value::Null), Fallback::Coalesce) => self.evaluate_node(second),
            (Some(_), Fallback::Or) => Ok(first),
            (Some(value), _) => Ok(value),
        }
    }

    /// As CEL specifies, an operand equal to `short_circuit_value` suppresses an error in the other.
    fn evaluate_logical_operation(
        &mut self,
        short_circuit_value: bool,
        operands: &'a [ExprNode; 2],
    ) -> EvalResult<'a> {
        let mut result = Ok(Value::Bool(!short_circuit_value));
        for operand in operands {
            match self.evaluate_node(operand).and_then(|value| value.to_bool()) {
                Ok(value) if value == short_circuit_value => {
                    return Ok(Value::Bool(short_circuit_value));
                }
                Ok(_) => {}
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    fn evaluate_comprehension(&mut self, comprehension: &'a Loop) -> EvalResult<'a> {
        let range = self.evaluate_node(&comprehension.range)?;
        self.charge_steps(range.count_elements())?;
        let items = range.list_elements()?;
        let initial_value = self.evaluate_node(&comprehension.initial_value)?;
        let slot = self.locals.len();
        self.locals.extend([initial_value, Value::Null]);
        let result = self.iterate_items(comprehension, items, slot);
        self.locals.truncate(slot);
        result
    }

    fn iterate_items(
        &mut self,
        comprehension: &'a Loop,
        items: Vec<Value<'a>>,
        slot: usize,
    ) -> EvalResult<'a> {
        // `all` and `exists` ignore one element's error if another element determines the result.
        let defers_errors = matches!(comprehension.step, ExprNode::Logic(..));
        let mut deferred_error = None;
        for item in items {
            self.locals[slot + 1] = item;
            match self.evaluate_node(&comprehension.step) {
                Ok(value) => self.locals[slot] = value,
                Err(error) if defers_errors && error != EvalError::CostLimitExceeded => {
                    deferred_error = Some(error)
                }
                Err(error) => return Err(error),
            }
            if !self.evaluate_node(&comprehension.condition)?.to_bool()? {
                return self.evaluate_node(&comprehension.result);
            }
        }
        deferred_error.map_or_else(|| self.evaluate_node(&comprehension.result), Err)
    }
}
