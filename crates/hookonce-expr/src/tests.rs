use super::*;
use crate::json::Json;

struct SampleScope(Json);

impl Scope for SampleScope {
    fn get_variable(&self, var: Var) -> Option<Value<'_>> {
        (var == Var::Event).then(|| self.0.get_root().into())
    }
}

fn create_sample_scope() -> SampleScope {
    let event = r#"{"type":"deposit.settled","n":1042,"price":10.10,"nil":null,"minor":59050,
        "long":1234567890123456789012345678901234567890,"big":9007199254740993,"at":"2027-01-02T03:04:05+07:00",
        "data":"action=order&order=A%201","items":[{"q":1},{"q":2},{}],"obj":{"z":1, "a":2.50}}"#;
    SampleScope(Json::from_bytes(event.as_bytes()).unwrap())
}

pub(super) fn evaluate_to_json(text: &str) -> String {
    let (expr, sample) = (Expr::compile_text(text), create_sample_scope());
    let value = expr.and_then(|expr| {
        expr.evaluate_value(&sample).map(|v| v.to_json()).map_err(|e| e.to_string())
    });
    value.map_or_else(|error| format!("error: {error}"), |json| String::from_utf8(json).unwrap())
}

#[test]
fn expressions_evaluate_to_exact_values() {
    for (text, expected) in [
        ("event.price", "10.10"),
        ("event.price * 100 == 1010", "true"),
        ("0.1 + 0.2 == 0.3", "true"),
        ("decimal(event.minor) / 100", "590.5"),
        ("event.minor / 100.0", "590.5"),
        ("100 * decimal('1.05')", "105.00"),
        ("event.minor / 50", "1181"),
        ("[int_div(event.minor, 100), int_div(-7, 2), int_div(7.0, 2)]", "[590,-3,3]"),
        ("[0.0 * 1.5, 0.0 / 3, -2.5 * 0.4, 1 / 0.008]", "[0,0,-1.00,125]"),
        ("-event.n", "-1042"),
        ("[event.big, event.long]", "[9007199254740993,1234567890123456789012345678901234567890]"),
        ("{'b': event.obj, 'a': null, ?'c': event.?none}", r#"{"b":{"z":1, "a":2.50},"a":null}"#),
        ("form(event.data).order + form(event.data).absent", r#""A 1""#),
        ("event.type.split('.')[0]", r#""deposit""#),
        ("event.none == 1 && false", "false"),
        ("event.n > 5 || event.none", "true"),
        ("has(event.nil) && !has(event.none)", "true"),
        ("event.?nil.x.y.orValue(7)", "7"),
        ("event.?n.orValue(event.none)", "1042"),
        ("event.?none.or(event.?n).or(event.none.?x).value()", "1042"),
        (
            "[coalesce(event.n, event.none), coalesce(event.nil, 1), event.?nil.orValue(1)]",
            "[1042,1,null]",
        ),
        ("event.items.filter(i, has(i.q)).map(i, i.q * 2)", "[2,4]"),
        ("[{}, {'q': 2}].exists(i, i.q == 2)", "true"),
        ("[1, 2].all(i, i > 0) && [1, 2].exists_one(i, i > 1)", "true"),
        ("'z' in event.obj && 2 in [1, 2] && event.obj == {'a': 2.5, 'z': 1}", "true"),
        ("event.type.matches('^dep.*d$')", "true"),
        ("timestamp(event.at) + duration('1h')", r#""2027-01-01T21:04:05Z""#),
        ("int(timestamp(1798900000123))", "1798900000"),
        ("size('น้ำ')", "3"),
        ("sha256('a').substring(0, 8)", r#""ca978112""#),
    ] {
        assert_eq!(evaluate_to_json(text), expected, "{text}");
    }
}

#[test]
fn errors_name_their_cause() {
    for (text, cause) in [
        ("evnt.type", "unknown name `evnt`"),
        ("lower(event.type)", "unknown function `lower`"),
        ("event.type ==", "bad expression at column"),
        ("event.none.x", "no field `none`"),
        ("event.n + 'a'", "an integer and text"),
        ("decimal(1) / 3", "not exact"),
        ("event.minor / 100", "`decimal(x) / 100`"),
        ("-event.minor / 100", "`int_div(a, b)`"),
        ("1 / 0", "divides by zero"),
        ("int_div(1, 0)", "divides by zero"),
        ("int_div(-9223372036854775808, -1)", "overflows"),
        ("int_div(event.price, 2)", "expected an integer"),
        ("decimal(1) / 99999999999999999", "not exact"),
        ("decimal('1e-20') * decimal('1e-20')", "not exact"),
        ("decimal('1e-20') / decimal('1e20')", "not exact"),
        ("9223372036854775807 + 1", "overflows"),
        ("int(event.price)", "expected an integer"),
        ("event.?type == 'x'", "orValue"),
        ("event.?type in ['deposit.settled']", "orValue"),
        ("[event.?n] == [1042]", "orValue"),
        ("{'n': event.?n} != {'n': 1042}", "orValue"),
        ("coalesce(1)", "wrong number of arguments"),
        ("event.items.all(i, i.q > 0)", "no field `q`"),
        ("sha256(form(event.data).absent)", "empty"),
    ] {
        assert!(evaluate_to_json(text).contains(cause), "{text} gave {}", evaluate_to_json(text));
    }
}

#[test]
fn evaluation_steps_are_bounded() {
    let list = "'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa'.split('')";
    let nested = format!("{list}.map(a, {list}.map(b, {list}.map(c, {list}.map(d, 1))))");
    assert!(evaluate_to_json(&nested).contains("steps"));
    let doubling = format!("[event]{}", ".map(x, [x, x, x, x, x, x, x, x])".repeat(9));
    assert!(evaluate_to_json(&doubling).contains("steps"), "{}", evaluate_to_json(&doubling));
}

#[test]
fn keys_are_text_and_never_empty() {
    let key = |text: &str| {
        Expr::compile_text(text)
            .unwrap()
            .evaluate_value(&create_sample_scope())
            .and_then(|v| v.to_key())
    };
    assert_eq!(key("event.n"), key("'1042'"));
    assert_ne!(key("['a:b', 'c']"), key("['a', 'b:c']"));
    for empty in
        ["event.nil", "''", "' '", "[]", "[event.n, event.nil]", "event.?none", "true", "event.obj"]
    {
        assert!(key(empty).is_err(), "{empty}");
    }
}
