//! Arithmetic and comparison. Every result is exact, or an error.

use std::cmp::Ordering;

use cel::common::ast::operators as op;
use rust_decimal::Decimal;

use super::{EvalError, Value, fail_evaluation};

pub const DIVISION_REMEDY: &str =
    "write `decimal(x) / 100` to keep the fraction, or `int_div(a, b)` to drop it";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
}

impl Operator {
    pub fn from_name(name: &str) -> Option<Operator> {
        Some(match name {
            op::ADD => Operator::Add,
            op::SUBSTRACT => Operator::Subtract,
            op::MULTIPLY => Operator::Multiply,
            op::DIVIDE => Operator::Divide,
            op::MODULO => Operator::Modulo,
            op::EQUALS => Operator::Equal,
            op::NOT_EQUALS => Operator::NotEqual,
            op::LESS => Operator::Less,
            op::LESS_EQUALS => Operator::LessOrEqual,
            op::GREATER => Operator::Greater,
            op::GREATER_EQUALS => Operator::GreaterOrEqual,
            op::IN => Operator::In,
            _ => return None,
        })
    }

    pub fn apply_to_operands<'a>(
        self,
        left: Value<'a>,
        right: Value<'a>,
    ) -> Result<Value<'a>, EvalError> {
        Ok(Value::Bool(match self {
            Operator::Equal => is_equal_value(&left, &right)?,
            Operator::NotEqual => !is_equal_value(&left, &right)?,
            Operator::Less => compare_ordered_values(&left, &right)?.is_lt(),
            Operator::LessOrEqual => compare_ordered_values(&left, &right)?.is_le(),
            Operator::Greater => compare_ordered_values(&left, &right)?.is_gt(),
            Operator::GreaterOrEqual => compare_ordered_values(&left, &right)?.is_ge(),
            Operator::In => contains_value(right.list_elements()?, &left)?,
            _ => return self.apply_arithmetic(left, right),
        }))
    }

    fn apply_arithmetic<'a>(
        self,
        left: Value<'a>,
        right: Value<'a>,
    ) -> Result<Value<'a>, EvalError> {
        use Operator::{Add, Subtract};
        use Value::{Duration, Int, Text, Time};
        let result = match (self, &left, &right) {
            (Operator::Divide, Int(a), Int(b))
                if a.checked_rem(*b).is_some_and(|remainder| remainder != 0) =>
            {
                return fail_evaluation(format!(
                    "an integer division has a remainder; {DIVISION_REMEDY}"
                ));
            }
            (_, Int(a), Int(b)) => self.apply_to_integers(*a, *b).map(Int),
            (Add, Text(a), Text(b)) => Some([&**a, &**b].concat().into()),
            (Add, a, b) if a.is_list() && b.is_list() => {
                Some(Value::from_items(a.list_elements()?.into_iter().chain(b.list_elements()?)))
            }
            (Add, Time(a), Duration(b)) | (Add, Duration(b), Time(a)) => {
                a.checked_add(*b).ok().map(Time)
            }
            (Add, Duration(a), Duration(b)) => a.checked_add(*b).map(Duration),
            (Subtract, Time(a), Duration(b)) => a.checked_sub(*b).ok().map(Time),
            (Subtract, Time(a), Time(b)) => Some(Duration(a.duration_since(*b))),
            (Subtract, Duration(a), Duration(b)) => a.checked_sub(*b).map(Duration),
            _ => match (left.to_decimal(), right.to_decimal()) {
                (Ok(a), Ok(b)) => self.apply_to_decimals(a, b).map(Value::Decimal),
                _ => return fail_with_type_mismatch("compute with", &left, &right),
            },
        };
        result.map_or_else(
            || fail_evaluation("the result overflows, is not exact, or divides by zero"),
            Ok,
        )
    }

    fn apply_to_integers(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Operator::Add => a.checked_add(b),
            Operator::Subtract => a.checked_sub(b),
            Operator::Multiply => a.checked_mul(b),
            Operator::Divide => a.checked_div(b),
            _ => a.checked_rem(b),
        }
    }

    fn apply_to_decimals(self, a: Decimal, b: Decimal) -> Option<Decimal> {
        let result = match self {
            Operator::Add => a.checked_add(b),
            Operator::Subtract => a.checked_sub(b),
            Operator::Multiply => {
                a.checked_mul(b).filter(|product| is_exact_product(a, b, *product))
            }
            Operator::Divide => a
                .checked_div(b)
                .map(|quotient| quotient.normalize())
                .filter(|quotient| is_exact_product(*quotient, b, a)),
            _ => a.checked_rem(b),
        }?;
        // The library rounds a result that needs all of its 28 digits, as 1 / 3 does.
        (result.mantissa().abs() < 10i128.pow(26) && result.scale() < 26).then_some(result)
    }
}

/// The library also rounds digits beyond the 28th decimal place, which can leave a short result or 0.
fn is_exact_product(left: Decimal, right: Decimal, product: Decimal) -> bool {
    let split_decimal = |number: Decimal| strip_zeros(number.mantissa(), number.scale().into());
    let (left_mantissa, left_scale) = split_decimal(left);
    let (right_mantissa, right_scale) = split_decimal(right);
    left_mantissa.checked_mul(right_mantissa).is_some_and(|mantissa| {
        strip_zeros(mantissa, left_scale + right_scale) == split_decimal(product)
    })
}

/// Returns the shortest mantissa, and its scale, for the same number.
fn strip_zeros(mut mantissa: i128, mut scale: i64) -> (i128, i64) {
    if mantissa == 0 {
        return (0, 0);
    }
    while mantissa % 10 == 0 {
        mantissa /= 10;
        scale -= 1;
    }
    (mantissa, scale)
}

fn is_equal_value(left: &Value, right: &Value) -> Result<bool, EvalError> {
    Ok(match (left, right) {
        // Comparing an optional would be false for any inner value, so the route would never match.
        (Value::Optional(_), _) | (_, Value::Optional(_)) => {
            return fail_with_type_mismatch("compare", left, right);
        }
        (Value::Null, Value::Null) => true,
        (Value::Digits(a), Value::Digits(b)) => a == b,
        (a, b) if a.is_list() && b.is_list() => {
            let pairs = a.list_elements()?.into_iter().zip(b.list_elements()?);
            a.count_elements() == b.count_elements()
                && is_every_result_true(pairs.map(|(a, b)| is_equal_value(&a, &b)))?
        }
        (a, b) if a.is_map() && b.is_map() => {
            let is_entry_equal = |key: &Value| match (a.get_element(key)?, b.get_element(key)?) {
                (Some(a), Some(b)) => is_equal_value(&a, &b),
                _ => Ok(false),
            };
            a.count_elements() == b.count_elements()
                && is_every_result_true(a.list_elements()?.iter().map(is_entry_equal))?
        }
        _ => compare_scalars(left, right).is_some_and(Ordering::is_eq),
    })
}

fn contains_value(items: Vec<Value>, needle: &Value) -> Result<bool, EvalError> {
    items
        .iter()
        .map(|item| is_equal_value(needle, item))
        .find(|is_equal| *is_equal != Ok(false))
        .unwrap_or(Ok(false))
}

fn is_every_result_true(
    mut results: impl Iterator<Item = Result<bool, EvalError>>,
) -> Result<bool, EvalError> {
    results.find(|result| *result != Ok(true)).unwrap_or(Ok(true))
}

fn compare_ordered_values(left: &Value, right: &Value) -> Result<Ordering, EvalError> {
    compare_scalars(left, right).map_or_else(|| fail_with_type_mismatch("compare", left, right), Ok)
}

fn compare_scalars(left: &Value, right: &Value) -> Option<Ordering> {
    Some(match (left, right) {
        (Value::Text(a), Value::Text(b)) => a.cmp(b),
        (Value::Int(a), Value::Int(b)) => a.cmp(b),
        (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
        (Value::Time(a), Value::Time(b)) => a.cmp(b),
        (Value::Duration(a), Value::Duration(b)) => a.cmp(b),
        (Value::Int(_) | Value::Decimal(_), Value::Int(_) | Value::Decimal(_)) => {
            left.to_decimal().ok()?.cmp(&right.to_decimal().ok()?)
        }
        _ => return None,
    })
}

fn fail_with_type_mismatch<T>(verb: &str, left: &Value, right: &Value) -> Result<T, EvalError> {
    fail_evaluation(format!("cannot {verb} {} and {}", left.get_type_name(), right.get_type_name()))
}
