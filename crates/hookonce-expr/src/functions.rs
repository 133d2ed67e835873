//! The functions that expressions can call. `a.f(b)` and `f(a, b)` are the same call.

use std::rc::Rc;

use aws_lc_rs::digest::{SHA256, digest};
use cel::common::ast::operators as op;
use rust_decimal::Decimal;

use super::operators::Operator;
use super::value::parse_decimal;
use super::{EvalError, EvalResult, Value, fail_evaluation};

/// Bounds `replace` and `join`, whose output can be far larger than their input.
const TEXT_BYTES_MAX: usize = 16 << 20;

#[derive(Debug)]
pub struct Function {
    name: &'static str,
    argument_count: usize,
    pub implementation: for<'a> fn(&[Value<'a>]) -> EvalResult<'a>,
}

const fn define_function(
    name: &'static str,
    arguments: usize,
    run: for<'a> fn(&[Value<'a>]) -> EvalResult<'a>,
) -> Function {
    Function { name, argument_count: arguments, implementation: run }
}

/// The functions that the compiler handles itself, since not all of their arguments are plain values.
const SPECIAL_FORMS: &str = "or, orValue, coalesce, has, matches, contact";

static FUNCTIONS: &[Function] = &[
    define_function(op::LOGICAL_NOT, 1, |a| Ok(Value::Bool(!a[0].to_bool()?))),
    define_function(op::NEGATE, 1, |a| {
        Operator::Subtract.apply_to_operands(Value::Int(0), a[0].clone())
    }),
    define_function("form", 1, parse_form),
    define_function("decimal", 1, |a| convert_to_decimal(&a[0]).map(Value::Decimal)),
    define_function("double", 1, |a| convert_to_decimal(&a[0]).map(Value::Decimal)),
    define_function("sha256", 1, compute_sha256),
    define_function("int", 1, convert_to_int),
    define_function("int_div", 2, divide_integers),
    define_function("string", 1, |a| a[0].to_text().map(Value::Text)),
    define_function("timestamp", 1, |a| a[0].to_time().map(Value::Time)),
    define_function("duration", 1, |a| {
        a[0].to_str()?
            .parse()
            .map(Value::Duration)
            .or_else(|_| fail_evaluation("the text is not a duration"))
    }),
    define_function("size", 1, get_size),
    define_function("contains", 2, |a| Ok(Value::Bool(a[0].to_str()?.contains(a[1].to_str()?)))),
    define_function("startsWith", 2, |a| {
        Ok(Value::Bool(a[0].to_str()?.starts_with(a[1].to_str()?)))
    }),
    define_function("endsWith", 2, |a| Ok(Value::Bool(a[0].to_str()?.ends_with(a[1].to_str()?)))),
    define_function("lowerAscii", 1, |a| Ok(a[0].to_str()?.to_ascii_lowercase().into())),
    define_function("upperAscii", 1, |a| Ok(a[0].to_str()?.to_ascii_uppercase().into())),
    define_function("trim", 1, |a| Ok(a[0].to_str()?.trim().to_owned().into())),
    define_function("split", 2, split_text),
    define_function("replace", 3, replace_text),
    define_function("substring", 2, extract_substring),
    define_function("substring", 3, extract_substring),
    define_function("join", 1, join_elements),
    define_function("join", 2, join_elements),
    define_function("hasValue", 1, |a| Ok(Value::Bool(a[0].clone().into_option().is_some()))),
    define_function("value", 1, |a| {
        a[0].clone().into_option().ok_or_else(|| EvalError::Missing("?".into()))
    }),
];

pub fn find_function(name: &str, argument_count: usize) -> Result<&'static Function, String> {
    let list_overloads = || FUNCTIONS.iter().filter(|function| function.name == name);
    list_overloads().find(|function| function.argument_count == argument_count).ok_or_else(|| {
        if list_overloads().next().is_some()
            || SPECIAL_FORMS.split(", ").any(|special| special == name)
        {
            return format!("`{name}` is called with the wrong number of arguments");
        }
        let mut names: Vec<_> = FUNCTIONS[2..].iter().map(|function| function.name).collect();
        names.dedup();
        format!("unknown function `{name}`; there are {}, {SPECIAL_FORMS}", names.join(", "))
    })
}

fn parse_form<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    let pairs = form_urlencoded::parse(args[0].to_str()?.as_bytes()).into_owned();
    Ok(Value::Form(Rc::new(pairs.collect())))
}

fn convert_to_decimal(value: &Value) -> Result<Decimal, EvalError> {
    match value {
        Value::Text(text) => parse_decimal(text.trim())
            .map_or_else(|| fail_evaluation("the text is not a number"), Ok),
        other => other.to_decimal(),
    }
}

/// Rejects an empty value: its hash would be a valid key, shared by every event that lacks the value.
fn compute_sha256<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    let bytes = match &args[0] {
        map if map.is_map() => map.to_json(),
        list if list.is_list() && list.list_elements()?.iter().any(Value::is_map) => list.to_json(),
        other => other.to_key()?.into_bytes(),
    };
    Ok(hex::encode(digest(&SHA256, &bytes)).into())
}

/// Unlike CEL's `int`, this fails on a fraction instead of truncating it, since it may be part of an
/// amount.
fn convert_to_int<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    match &args[0] {
        Value::Time(time) => Ok(Value::Int(time.as_second())),
        Value::Duration(duration) => Ok(Value::Int(duration.as_secs())),
        other => Value::Decimal(convert_to_decimal(other)?).to_int().map(Value::Int),
    }
}

/// Rounds toward zero, as CEL's own `/` does.
fn divide_integers<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    match args[0].to_int()?.checked_div(args[1].to_int()?) {
        Some(quotient) => Ok(Value::Int(quotient)),
        None => fail_evaluation("`int_div` overflows or divides by zero"),
    }
}

fn get_size<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    let size = match &args[0] {
        Value::Text(text) => text.chars().count(),
        other if other.is_list() || other.is_map() => other.count_elements(),
        other => return other.fail_with_type_error("text, a list or a map"),
    };
    Ok(Value::Int(size as i64))
}

fn split_text<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    const PARTS_MAX: usize = 100_000;
    let (text, separator) = (args[0].to_str()?, args[1].to_str()?);
    let parts = text.split(separator).filter(|part| !(separator.is_empty() && part.is_empty()));
    let parts = Value::from_items(parts.take(PARTS_MAX + 1).map(|part| part.to_owned().into()));
    if parts.count_elements() > PARTS_MAX { Err(EvalError::CostLimitExceeded) } else { Ok(parts) }
}

fn replace_text<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    let (text, from, to) = (args[0].to_str()?, args[1].to_str()?, args[2].to_str()?);
    if text.matches(from).count().saturating_mul(to.len()) > TEXT_BYTES_MAX {
        return Err(EvalError::CostLimitExceeded);
    }
    Ok(text.replace(from, to).into())
}

fn extract_substring<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    let text = args[0].to_str()?;
    let length = text.chars().count() as i64;
    let (start, end) = (args[1].to_int()?, args.get(2).map_or(Ok(length), Value::to_int)?);
    if start < 0 || start > end || end > length {
        return fail_evaluation("`substring` reaches outside the text");
    }
    Ok(text.chars().take(end as usize).skip(start as usize).collect::<String>().into())
}

fn join_elements<'a>(args: &[Value<'a>]) -> EvalResult<'a> {
    let separator = args.get(1).map_or(Ok(""), Value::to_str)?;
    let parts =
        args[0].list_elements()?.iter().map(Value::to_text).collect::<Result<Vec<_>, _>>()?;
    if parts.len().saturating_mul(separator.len()) > TEXT_BYTES_MAX {
        return Err(EvalError::CostLimitExceeded);
    }
    Ok(parts.join(separator).into())
}
