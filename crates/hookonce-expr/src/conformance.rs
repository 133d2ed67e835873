//! Compares integer arithmetic with the conformance tests of the CEL specification.

use regex::Regex;

use super::tests::evaluate_to_json;

/// Returns each expression of the `int64_math` section, with its value unless it must fail.
fn read_integer_cases() -> Vec<(String, Option<String>)> {
    let path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/cel/integer_math.textproto");
    let file = std::fs::read_to_string(path).unwrap();
    let (section, _) = file.split_once(r#"name: "uint64_math""#).unwrap();
    let pattern =
        Regex::new(r#"expr: "(.+)"[^{]*\{\s*(?:(?:int64|bool)_value: ([-\w]+))?"#).unwrap();
    let cases = pattern.captures_iter(section).map(|captures| {
        (captures[1].to_owned(), captures.get(2).map(|value| value.as_str().to_owned()))
    });
    cases.collect()
}

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_integer_arithmetic_agrees_with_cel() {
    let cases = read_integer_cases();
    assert!(cases.len() > 30, "{}", cases.len());
    for (text, expected) in cases {
        let actual = evaluate_to_json(&text);
        match expected {
            Some(expected) => assert_eq!(actual, expected, "{text}"),
            // CEL defines no unsigned negation, and bounds unsigned results. Here they are exact decimals.
            None if text.contains('u') => {
                assert!(actual.parse::<i128>().is_ok(), "{text}: {actual}")
            }
            None => assert!(actual.starts_with("error: "), "{text}: {actual}"),
        }
    }
}

/// The deliberate deviation: where CEL's `/` truncates, ours fails and `int_div` gives CEL's value.
#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_inexact_division_fails_where_cel_truncates() {
    let mut division_count = 0;
    for (text, expected) in read_integer_cases() {
        let (Some((dividend, divisor)), Some(expected)) = (text.split_once(" / "), expected) else {
            continue;
        };
        let dividend: i64 = dividend.parse().unwrap();
        let inexact_dividend = dividend + dividend.signum();
        assert!(
            evaluate_to_json(&format!("{inexact_dividend} / {divisor}"))
                .contains("has a remainder")
        );
        assert_eq!(evaluate_to_json(&format!("int_div({inexact_dividend}, {divisor})")), expected);
        division_count += 1;
    }
    assert_eq!(division_count, 3);
}
