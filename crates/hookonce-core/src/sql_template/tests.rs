use super::Dialect::{MySql, Postgres, Sqlite};
use super::*;

fn compile_sql(dialect: Dialect, sql: &str) -> Result<CompiledQuery, StatementError> {
    Statement { sql: sql.to_owned(), rows: ExpectedRows::One }.compile_query(dialect)
}

#[test]
fn parameters_are_found_only_in_code() {
    for (dialect, sql, expected) in [
        (Postgres, "SELECT :a::int, :a, b::text;", "SELECT <a>::int, <a>, b::text"),
        (Postgres, "SELECT ':a''s', \":b\", '\\', :c -- :d;", "SELECT ':a''s', \":b\", '\\', <c>"),
        (
            Postgres,
            "SELECT E'\\':a', $$:b;$$, $x$ $$ :c $x$, :d",
            "SELECT E'\\':a', $$:b;$$, $x$ $$ :c $x$, <d>",
        ),
        (Postgres, "/* /* :a */ :b */ SELECT j ? :c, j # 1, a$1", "SELECT j ? <c>, j # 1, a$1"),
        (
            Postgres,
            "SELECT l[1:n], l[:i], ARRAY[:a,:b], f(x := :c)",
            "SELECT l[1:n], l[<i>], ARRAY[<a>,<b>], f(x := <c>)",
        ),
        (MySql, "SELECT '\\':a', `:b`, @v := :c # :d", "SELECT '\\':a', `:b`, @v := <c>"),
        (MySql, "SELECT 1--:a /* /* */ , :b -- :c", "SELECT 1--<a> /* /* */ , <b>"),
        (
            Sqlite,
            "SELECT [:a], `:b`, '\\', :ยอดเงิน, :userId\r\n;\r\n",
            "SELECT [:a], `:b`, '\\', <ยอดเงิน>, <userId>",
        ),
    ] {
        let query = compile_sql(dialect, sql).unwrap();
        assert_eq!(query.render_sql(|index| format!("<{}>", query.parameters[index])), expected);
    }
}

#[test]
fn statements_that_could_break_the_transaction_are_rejected() {
    for (dialect, sql, cause) in [
        (Postgres, " -- nothing\n;", "no statement"),
        (Postgres, "/* c */ commit", "cannot begin with `commit`"),
        (MySql, "TRUNCATE t", "cannot begin with `TRUNCATE`"),
        (Sqlite, "PRAGMA synchronous = 0", "cannot begin with `PRAGMA`"),
        (Postgres, "DELETE FROM t; COMMIT", "as a list"),
        (MySql, "CALL credit(:a)", "make it a function"),
        (Postgres, "CALL credit(:a)", "rows = \"any\""),
        (MySql, "/*!50000 COMMIT */ SELECT 1", "can hide"),
        (Postgres, "SELECT $1", "`$1` is a placeholder"),
        (MySql, "SELECT ?", "`?` is a placeholder"),
        (Sqlite, "SELECT @name", "`@name` is a placeholder"),
        (MySql, "SELECT 'a\\'", "a quote is never closed"),
        (Postgres, "SELECT 1 /* /* */", "a comment is never closed"),
        (Postgres, "SELECT $a$ 1 $b$", "a dollar quote is never closed"),
    ] {
        let error = compile_sql(dialect, sql).unwrap_err().to_string();
        assert!(error.contains(cause), "{sql}: {error}");
    }
}

#[test]
fn no_substring_of_a_statement_panics() {
    let sql = "SELECT E'\\ก''', $ก$ $ก$, \"ก\", `ก`, [ก], :ก::ก /* ก */ --ก\n #ก";
    let list_boundaries = || (0..=sql.len()).filter(|&offset| sql.is_char_boundary(offset));
    let parts = list_boundaries()
        .flat_map(|start| list_boundaries().filter_map(move |end| sql.get(start..end)));
    let results =
        parts.flat_map(|part| [Postgres, MySql, Sqlite].map(|dialect| compile_sql(dialect, part)));
    assert!(results.filter(Result::is_ok).count() > 0);
}

#[test]
fn target_names_exclude_columns_and_read_only_tables() {
    for (sql, expected) in [
        ("INSERT INTO shop.`Log` (a) SELECT a FROM other", &["into", "shop", "log", "log"][..]),
        ("WITH c AS (SELECT 1) UPDATE w SET a = (SELECT b FROM other)", &["w", "as"]),
        ("DELETE FROM w WHERE a IN (SELECT b FROM other)", &["from", "w", "in"]),
        ("SELECT credit(a) FROM w FOR UPDATE", &["credit"]),
    ] {
        assert_eq!(compile_sql(MySql, sql).unwrap().target_names, expected);
    }
}

#[test]
fn parameter_has_comparand_only_when_alone_in_equality_test() {
    let sql = "UPDATE t JOIN u ON u.a = :yes SET b = :no, c = c + :no, d = IF(e = :yes, :no, :no)
               WHERE shop.`t`.f = :yes AND (g IN (:yes, :yes) OR h >= :no) AND i + j = :no
                 AND k = :no + 1 AND l = :no DIV 2 AND length(m) = :unknown AND n = :yes
                 AND :yes = u.o AND (:yes = p) AND :no = q + 1 AND 1 + :no = r AND :unknown = length(s) AND :yes = v
                 AND a <> :yes AND a != :yes AND :yes <=> a AND a <= :no AND a NOT IN ('x', :yes, :no + 1)
                 AND (a, b + 1) = (:yes, :no) AND (a, b) IN ((:yes, :yes)) AND lower(a) = (:yes)
                 AND a->>'$.b' = :yes AND a->'$.b' = :no AND json_extract(a, '$.b') = :no AND :no = :no
                 AND CASE a WHEN :yes THEN :no END AND :unknown IN (SELECT a FROM w WHERE b = :yes)
                 AND a = coalesce(:unknown, a)";
    let query = compile_sql(MySql, sql).unwrap();
    for (index, name) in query.parameters.iter().enumerate() {
        let expected = match name.as_str() {
            "yes" => Some(Comparand::ColumnOrText),
            "unknown" => Some(Comparand::UnknownType),
            _ => None,
        };
        assert_eq!(query.comparands[index], expected, "before {}", query.fragments[index + 1]);
    }
}

#[test]
fn parameter_is_traced_to_column_that_stores_it() {
    let describe_assignment = |assignment: &Option<Assignment>| {
        let Some(Assignment { tables, column, exponent }) = assignment else {
            return "-".to_owned();
        };
        let column = match column {
            ColumnReference::Name(name) => name.clone(),
            ColumnReference::Index(index) => index.to_string(),
        };
        let scaling = if *exponent == 0 { String::new() } else { format!("^{exponent}") };
        format!("{}:{column}{scaling}", tables.join("|"))
    };
    for (dialect, sql, expected) in [
        (MySql, "UPDATE t SET a = a - :x, `B` = -(:x + 1) WHERE c = :x", "t:a t:b -"),
        (
            MySql,
            "UPDATE IGNORE s.t x JOIN u ON x.i = :x SET x.a = :x, u.b = :x, c = :x",
            "- s.t:a u:b s.t|u:c",
        ),
        (
            MySql,
            "UPDATE t SET a = :x * 100, b = b + :x / 100.0, c = :x * -0.01",
            "t:a^2 t:b^-2 t:c^-2",
        ),
        (
            MySql,
            "UPDATE t SET a = ROUND(:x), b = :x * 1.07, c = :x > 1, d = 10 / :x, e = :x * :x",
            "- - - - - -",
        ),
        (
            MySql,
            "UPDATE t SET a = IF(:x, :x, GREATEST(0, a - :x)), b = CASE WHEN :x THEN :x ELSE :x END",
            "- t:a t:a - t:b t:b",
        ),
        (
            MySql,
            "INSERT INTO t VALUES (1, :x), (:x, 2) ON DUPLICATE KEY UPDATE a = a + :x",
            "t:1 t:0 t:a",
        ),
        (MySql, "REPLACE t SET a = REPLACE(:x, 'a', 'b'), b = (SELECT :x FROM u)", "- t:b"),
        (
            MySql,
            "INSERT t PARTITION (p) (a, b) SELECT :x AS a, c + :x FROM u WHERE d = :x UNION SELECT 1, :x b",
            "t:a t:b - t:b",
        ),
        (MySql, "INSERT INTO t SELECT :x, u.*, :x FROM u", "t:0 -"),
        (MySql, "SELECT REPLACE(a, :x, :x) FROM t FOR UPDATE", "- -"),
        (
            Postgres,
            "INSERT INTO t AS x (a) VALUES (:x::numeric) ON CONFLICT (a) DO UPDATE SET (b, c) = (:x, :x::numeric(9, 2))",
            "t:a t:b -",
        ),
        (
            Postgres,
            "WITH w AS (UPDATE t SET a = :x RETURNING a) INSERT INTO u (b, c) SELECT a, :x FROM w",
            "t:a u:c",
        ),
        (
            Postgres,
            "MERGE INTO t USING u ON i = :x WHEN MATCHED THEN UPDATE SET a = :x WHEN NOT MATCHED THEN INSERT (b) VALUES (:x)",
            "- t:a t:b",
        ),
        (Sqlite, "INSERT OR REPLACE INTO [t] (a) VALUES (:x)", "[t]:a"),
    ] {
        let query = compile_sql(dialect, sql).unwrap();
        let assignments: Vec<_> = query.assignments.iter().map(describe_assignment).collect();
        assert_eq!(assignments.join(" "), expected, "{sql}");
    }
}

#[test]
fn settings_accept_one_statement_or_a_list() {
    #[derive(Debug, Deserialize)]
    struct Route {
        sql: Statements,
    }
    let parse_statements =
        |text: &str| toml::from_str::<Route>(&format!("sql = {text}")).map(|route| route.sql);
    let rows = |text| {
        parse_statements(text).unwrap().0.iter().map(|statement| statement.rows).collect::<Vec<_>>()
    };
    assert_eq!(rows("'SELECT 1'"), [ExpectedRows::One]);
    assert_eq!(rows("{ sql = 'SELECT 1', rows = 'any' }"), [ExpectedRows::Any]);
    assert_eq!(
        rows("['SELECT 1', { sql = 'SELECT 2', rows = 'any' }]"),
        [ExpectedRows::One, ExpectedRows::Any]
    );
    assert!(
        parse_statements("{ sql = 'SELECT 1', row = 'any' }")
            .unwrap_err()
            .to_string()
            .contains("unknown field `row`")
    );
    let error =
        parse_statements("['SELECT 1', 'END']").unwrap().compile_queries(Sqlite).unwrap_err();
    assert!(error.to_string().starts_with("statement 2: "), "{error}");
}
