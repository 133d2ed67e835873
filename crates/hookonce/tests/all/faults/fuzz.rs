//! Seeded fuzzing of the bank statement, SQL and expression parsers. Webhook requests are fuzzed next to
//! their parsers, in `core::source`. `HOOKONCE_FUZZ_CASES` sets the case count for both.

use fastrand::Rng;
use hookonce_bank_statement::ReadOptions;
use hookonce_core::sql_template::{Dialect, ExpectedRows, Statement, Statements};
use hookonce_expr::json::Json;
use hookonce_expr::{Expr, Scope, Value, Var};

use crate::support::get_env_count;

fn run_seeded_cases(mut run: impl FnMut(&mut Rng) -> bool) {
    let cases = get_env_count("HOOKONCE_FUZZ_CASES", 3000);
    let checked_count = (0..cases).filter(|seed| run(&mut Rng::with_seed(*seed))).count();
    assert!(
        checked_count as u64 > cases / 100,
        "only {checked_count} cases got far enough to be judged"
    );
}

/// Concatenates up to `max_count` random items of `tokens`, which are separated by `|`.
fn concat_random_tokens(rng: &mut Rng, tokens: &str, max_count: usize) -> String {
    let tokens: Vec<_> = tokens.split('|').collect();
    (0..rng.usize(1..=max_count)).map(|_| tokens[rng.usize(..tokens.len())]).collect()
}

fn parse_statement(
    text: &str,
    request: &ReadOptions,
) -> Option<Vec<hookonce_bank_statement::StatementEntry>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    hookonce_bank_statement::read_statement(file.path(), request, &|_| ())
        .ok()
        .map(|statement| statement.entries)
}

#[test]
fn amount_in_any_format_is_parsed_exactly_or_rejected() {
    run_seeded_cases(|rng| {
        let separators = [("", "."), (",", "."), (".", ","), (" ", ","), ("'", "."), ("", ",")];
        let (thousands, point) = rng.choice(separators).unwrap();
        let (prefix, suffix) =
            rng.choice([("", ""), ("฿", ""), ("THB ", ""), ("", " บาท")]).unwrap();
        let separator = rng.choice([',', ';', '\t']).unwrap();
        let trim = rng.bool();
        let mut text = format!("key{separator}amount\n");
        let mut expected_minor_amounts = Vec::new();
        for row in 0..rng.usize(1..4) {
            let digits = rng.u32(1..11);
            let step = rng.choice([1, 10, 100]).unwrap();
            let minor = rng.i64(0..10_i64.pow(digits)) / step * step;
            let integer_part = (minor / 100).to_string();
            let groups: Vec<_> =
                integer_part.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
            let fraction = format!("{point}{:02}", minor % 100);
            let fraction = if trim {
                fraction.trim_end_matches('0').trim_end_matches(point)
            } else {
                &fraction
            };
            text += &format!(
                "k{row}{separator}\"{prefix}{}{fraction}{suffix}\"\n",
                groups.join(thousands)
            );
            expected_minor_amounts.push(minor.to_string());
        }
        let request = ReadOptions { amount: Some("amount".into()), ..ReadOptions::new("key") };
        let Some(entries) = parse_statement(&text, &request) else { return false };
        let actual = entries.iter().filter_map(|entry| entry.amount?.checked_mul(100.into()));
        assert_eq!(
            actual.map(|minor| minor.normalize().to_string()).collect::<Vec<_>>(),
            expected_minor_amounts,
            "{text}"
        );
        true
    });
}

#[test]
fn statement_parser_handles_arbitrary_cells() {
    let amount = "1|0|50|999|.|,|-|(|)|฿|๕|บ.|e9| |99999999999999999999999999999|\"|\u{feff}";
    let date = "2027-01-02|02/01/2570|31|12|/|-|.| |T|:|00|Z|+07|ม.ค.|Jan|๒|99999999999|pm|\n";
    run_seeded_cases(|rng| {
        let text = format!(
            "key;amount;date\nk;{};{}\n",
            concat_random_tokens(rng, amount, 4),
            concat_random_tokens(rng, date, 7)
        );
        let amount = rng.bool().then(|| "amount".into());
        let date = rng.bool().then(|| "date".into());
        let request = ReadOptions { amount, date, ..ReadOptions::new("key") };
        let Some(entries) = parse_statement(&text, &request) else { return false };
        let is_complete = |entry: &hookonce_bank_statement::StatementEntry| {
            (entry.amount.is_some(), entry.day.is_some())
                == (request.amount.is_some(), request.date.is_some())
        };
        assert!(entries.iter().all(is_complete), "{text}");
        true
    });
}

#[test]
fn sql_template_parser_agrees_with_sqlite_on_parameters_and_statement_count() {
    let sqlite = rusqlite::Connection::open_in_memory().unwrap();
    let tokens = ":a|:b|1|'|''|\"|`|[|]|--|/*|*/|\n| |,|;|\\|?|@x|$x|ก|x'|SELECT 2| AS ";
    run_seeded_cases(|rng| {
        let sql = format!("SELECT {}", concat_random_tokens(rng, tokens, 8));
        let statements = Statements(vec![Statement { sql: sql.clone(), rows: ExpectedRows::One }]);
        let [.., Ok(queries)] = [Dialect::Postgres, Dialect::MySql, Dialect::Sqlite]
            .map(|dialect| statements.compile_queries(dialect))
        else {
            return false;
        };
        match sqlite.prepare(&queries[0].render_sql(|_| '?')) {
            Ok(prepared) => {
                assert_eq!(prepared.parameter_count(), queries[0].parameters.len(), "{sql}")
            }
            Err(error) => assert_ne!(error, rusqlite::Error::MultipleStatement, "{sql}"),
        }
        true
    });
}

#[test]
fn expression_yields_valid_json_or_error() {
    struct FuzzEventScope(Json);
    impl Scope for FuzzEventScope {
        fn get_variable(&self, _: Var) -> Option<Value<'_>> {
            Some(self.0.get_root().into())
        }
    }
    fn generate_expression(rng: &mut Rng, depth: u8) -> String {
        let atoms = "event|event.n|event.big|event.t|event.list|event.?no|0|-1|9223372036854775807|0.1|1e28|''|'ก=1'|'1h'|null|true";
        if depth == 0 {
            return concat_random_tokens(rng, atoms, 1);
        }
        let a = generate_expression(rng, depth - 1);
        let b = generate_expression(rng, depth / 2);
        match rng.u8(..4) {
            0 => format!("({a} {} {b})", concat_random_tokens(rng, "+|-|*|/|%|<|==|in|&&", 1)),
            1 => format!(
                "{}({a})",
                concat_random_tokens(
                    rng,
                    "int|decimal|string|timestamp|duration|size|form|sha256|-",
                    1
                )
            ),
            2 => format!(
                "({a}).{}({b})",
                concat_random_tokens(rng, "substring|split|join|orValue|contains", 1)
            ),
            _ => concat_random_tokens(
                rng,
                &format!("({a})[{b}]|[{a}, {b}]|{{{a}: {b}}}|({a}).map(x, {b})"),
                1,
            ),
        }
    }
    let event =
        r#"{"n":-9223372036854775808,"big":1e400,"t":"9999-12-30T00:00:00Z","list":[1,"\ud83d"]}"#;
    let sample = FuzzEventScope(Json::from_bytes(event.as_bytes()).unwrap());
    run_seeded_cases(|rng| {
        let depth = rng.u8(1..4);
        let text = generate_expression(rng, depth);
        let Ok(expr) = Expr::compile_text(&text) else { return false };
        let Ok(value) = expr.evaluate_value(&sample) else { return false };
        assert!(Json::from_bytes(&value.to_json()).is_ok(), "{text}");
        true
    });
}
