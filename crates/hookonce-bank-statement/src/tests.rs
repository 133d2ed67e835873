use std::io::{Cursor, Write};

use super::*;

const EXPECTED_ENTRIES: [&str; 2] = ["A1 1234.5 2027-01-02", "A2 -20 2027-01-31"];

fn build_options() -> ReadOptions {
    let zone = TimeZone::fixed(jiff::tz::offset(7));
    ReadOptions {
        amount: Some("amount".into()),
        date: Some("date".into()),
        zone,
        ..ReadOptions::new("order_id")
    }
}

fn read_entries(content: impl AsRef<[u8]>, options: &ReadOptions) -> Result<Vec<String>, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    let statement =
        read_statement(file.path(), options, &|_| ()).map_err(|error| error.to_string())?;
    let format_entry = |entry: &StatementEntry| {
        format!("{} {} {}", entry.key, entry.amount.unwrap().normalize(), entry.day.unwrap())
    };
    Ok(statement.entries.iter().map(format_entry).collect())
}

fn build_csv(amounts: [&str; 2], dates: [&str; 2]) -> String {
    format!(
        "order_id;amount;date\nA1;{};{}\nA2;{};{}\n",
        amounts[0], dates[0], amounts[1], dates[1]
    )
}

const AMOUNTS: [&str; 2] = ["1234.50", "-20"];
const DATES: [&str; 2] = ["2027-01-02", "2027-01-31"];

#[test]
fn layout_does_not_change_the_result() {
    for file in [
        "order_id,amount,date\nA1,1234.50,2027-01-02\nA2,-20,2027-01-31",
        "\u{feff}\"Order ID\",\"AMOUNT (THB)\",\"Date\"\r\n\"A1\",\"1,234.50\",\"2027-01-02\"\r\n\r\nA2,-20,2027-01-31,,\r\n,,\r\n",
        "date,order_id,amount,bank\n2027-01-02,A1,1234.5,004,\n2027-01-31,A2,-20,004,\n",
        "date,order_id,amount,bank,note\n2027-01-02,A1,1234.5,004\n2027-01-31,A2,-20,004,hello\n",
        "date,order_id,amount,fee\n2027-01-02,A1,1234.5,15.00,\n2027-01-31,A2,-20,15.00,\n",
        "order_id,amount,date\nA1,1234.50,2027-01-02\nA2,-20,2027-01-31\nTotal (฿),1,\nTotal 1 record,1,\nรวมเป็นเงิน,1,\n",
        "date\tamount\torder_id\r2027-01-02\t1234.50\tA1\r2027-01-31\t-20\tA2\r",
        "sep=;\nStatement, January\n;;\norder_id;amount;date\n A1 ;1234,5;2027-01-02\nORDER_ID;Amount;Date\n'A2;-20;2027-01-31\n",
        "| order_id | amount | date |\n|---|---|---|\n| A1 | 1234.5 | 2027-01-02 |\n| A2 | -20 | 2027-01-31 |\n",
        "note,order_id,amount,date\n\"two\nlines\",=\"A1\",1234.5,2027-01-02\n,A2,-20,2027-01-31\nรวม,,1214.5,\nPrinted on Monday\n",
        "order_id,amount,date\nA1,1234.50,2027-01-02\nA2,-20,2027-01-31\nTotal:,1214.50,\nEnd of statement\n",
        "order_id,amount,date\nA1,1234.50,2027-01-02\nA2,-20,2027-01-31\nรวม 2 รายการ,1214.50,\nยอดรวมสุทธิ,1214.50,\nจบรายงาน\n",
        "no,order_id,amount,date\n1,A1,1234.50,2027-01-02\n2,A2,-20,2027-01-31\nTotal (2 items),,1214.50,\n,Total amount,1214.50,\n",
    ] {
        assert_eq!(read_entries(file, &build_options()).unwrap(), EXPECTED_ENTRIES, "{file}");
    }
    let keys = "order_id,amount,date\nSUM 1042,5,2027-01-02\nรวมบิล-1042,5,2027-01-02";
    assert_eq!(read_entries(keys, &build_options()).unwrap().len(), 2);
}

#[test]
fn amounts_are_parsed_in_every_supported_format() {
    for amounts in [
        ["฿1,234.50", "-฿20.00"],
        ["1.234,50 €", "20,00- €"],
        ["1\u{a0}234,5 บาท", "(20)"],
        ["THB 1'234.50 CR", "20.00 Dr"],
        ["๑,๒๓๔.๕๐", "−๒๐.-"],
        ["บ.1234.50", "บ.-20"],
        ["+1234.5000000000002", "-20.000"],
    ] {
        assert_eq!(
            read_entries(build_csv(amounts, DATES), &build_options()).unwrap(),
            EXPECTED_ENTRIES,
            "{amounts:?}"
        );
    }
    let zeros = read_entries(build_csv(["-", "฿ -"], DATES), &build_options()).unwrap();
    assert_eq!(zeros, ["A1 0 2027-01-02", "A2 0 2027-01-31"]);
}

#[test]
fn dates_are_parsed_in_either_era_and_converted_to_the_time_zone() {
    for dates in [
        ["02/01/2570", "31/01/2570 23:59"],
        ["1/2/2027 9:05 PM", "1/31/2027"],
        ["02-01-70", "31.01.27"],
        ["2 ม.ค. 2570 14.30 น.", "วันอาทิตย์ที่ ๓๑ มกราคม พ.ศ. ๒๕๗๐"],
        ["12.30 น. 02/01/2570", "09.15.30 31/01/2570"],
        ["14.30น. 2 ม.ค. 70", "31.01.27 09.15"],
        ["02.01.27 - 14:30", "31.01. 2027"],
        ["Jan 2nd, 2027", "10:15 31-JAN-27"],
        ["2027-01-01T17:00:00.5Z", "2570-02-01 01:59:00+09:00"],
        ["Fri, 1 Jan 2027 5:30 pm GMT", "20270131"],
        ["46389.75", "1801353600"],
    ] {
        assert_eq!(
            read_entries(build_csv(AMOUNTS, dates), &build_options()).unwrap(),
            EXPECTED_ENTRIES,
            "{dates:?}"
        );
    }
    assert_eq!(
        read_entries(build_csv(AMOUNTS, ["29/02/2571"; 2]), &build_options()).unwrap()[0],
        "A1 1234.5 2028-02-29"
    );
}

#[test]
fn ambiguous_value_is_resolved_by_its_column_or_an_option_or_rejected() {
    let read_first_entry = |amounts, dates, options: &ReadOptions| {
        read_entries(build_csv(amounts, dates), options).map(|rows| rows[0].clone())
    };
    assert_eq!(
        read_first_entry(["1,234", "0.50"], DATES, &build_options()).unwrap(),
        "A1 1234 2027-01-02"
    );
    assert_eq!(
        read_first_entry(["1,234", "0,50"], DATES, &build_options()).unwrap(),
        "A1 1.234 2027-01-02"
    );
    assert!(
        read_first_entry(["1,234", "5"], DATES, &build_options())
            .unwrap_err()
            .starts_with("line 2: `1,234` may have thousands")
    );
    assert!(
        read_first_entry(AMOUNTS, ["01/02/2027"; 2], &build_options())
            .unwrap_err()
            .contains("--date-order")
    );
    let explicit_options = ReadOptions {
        decimal_mark: "point".parse().ok(),
        date_order: "dmy".parse().ok(),
        ..build_options()
    };
    assert_eq!(
        read_first_entry(["1,234", "5"], ["01/02/2027"; 2], &explicit_options).unwrap(),
        "A1 1234 2027-02-01"
    );
}

#[test]
fn invalid_file_error_reports_line_and_cause() {
    for (rows, cause) in [
        ("A1,1,234.50,2027-01-02,x", "line 2: there are more cells than headings"),
        ("A1,5,4 ม.ค. 18.30", "is not a date"),
        ("A1,5,27-01-03", "is not a date"),
        ("\r\n\r\nA1,12k,2027-01-02", "line 4: `12k` is not an amount"),
        ("A1,1.2.3,2027-01-02", "is not an amount"),
        ("A1,100.-200.-,2027-01-02", "is not an amount"),
        ("A1,--5,2027-01-02", "is not an amount"),
        ("A1,99999999999999999999999999999999999999999,2027-01-02", "is not an amount"),
        ("A1,1.23457E+06,2027-01-02", "may have lost digits"),
        ("A1,,2027-01-02", "the amount is empty"),
        ("A1,฿5,2027-01-02\nA2,$5,2027-01-02", "line 3: `$5` is in another currency"),
        ("A1,5,2027-02-30", "is not a date"),
        (",5,2027-01-02", "--skip-keyless"),
        ("1.23457E+17,5,2027-01-02", "has lost digits"),
        ("A1,5,2027-01-02,\"open\nA2,5,2027-01-02", "line 2: a quote opens here"),
    ] {
        let message =
            read_entries(format!("order_id,amount,date,note\n{rows}\n"), &build_options())
                .unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    for (file, cause) in [
        (&b""[..], "the file is empty"),
        (
            b"Title\nref;amount;date\n",
            "no column is headed `order_id`; the headings seem to be: `ref`, `amount`, `date`",
        ),
        (b"order_id,amount,amount,date\n", "several columns are headed `amount`"),
        (b"order_id,amount,date\n\xa1,5,2027-01-02\n", "--encoding windows-874"),
        (b"date,order_id,amount,note\n2027-01-02,A1,1,234.50,\n", "more cells than headings"),
        (
            b"date,order_id,amount,note\n2027-01-02,A1,20,25,\n2027-01-02,A2,5,\n",
            "more cells than headings",
        ),
        (b"name,order_id,amount,date\nTotal Access Ltd,,5,2027-01-02\n", "--skip-keyless"),
        ("name,order_id,amount,date\nรวมชัย ใจดี,,5,2027-01-02\n".as_bytes(), "--skip-keyless"),
        (
            b"date,order_id,amount,note\n2027-01-02,A2,5\n2027-01-02,A1,1,234.50\n",
            "line 3: there are more",
        ),
        (b"o\0r\0d\0e\0r\0", "utf-16le"),
        (b"\xd0\xcf\x11\xe0", "an old .xls"),
        (b"PK\x03\x04 cut short", "the workbook cannot be read"),
    ] {
        let message = read_entries(file, &build_options()).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn encoding_comes_from_the_option_or_a_byte_order_mark() {
    let text = "order_id,amount,date\nก1,฿5,2 ม.ค. 70\n";
    let thai = ReadOptions { encoding: Some("windows-874".into()), ..build_options() };
    assert_eq!(
        read_entries(encoding_rs::WINDOWS_874.encode(text).0, &thai).unwrap(),
        ["ก1 5 2027-01-02"]
    );
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read_entries(utf16, &build_options()).unwrap(), ["ก1 5 2027-01-02"]);
}

#[test]
fn exported_text_is_escaped_and_round_trips() {
    for key in ["=1+1", "@SUM(A1)", "-2", "007", "1-2", "3/4", "MAR1", "12345678901234567890"] {
        let cell = as_spreadsheet_text(key);
        assert!(cell.starts_with('\''));
        let file = format!("order_id,amount,date\n{cell},5,2027-01-02");
        assert_eq!(read_entries(file, &build_options()).unwrap(), [format!("{key} 5 2027-01-02")]);
    }
    assert_eq!(as_spreadsheet_text("order-1"), "order-1");
}

/// Builds a workbook from rows of cells: `#5` is a number, `@5` a date and anything else text.
fn build_workbook(sheets: &[&[&[&str]]]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let mut add_file = |name: &str, xml: String| {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(xml.as_bytes()).unwrap();
    };
    let cell = |text: &&str| match text.split_at_checked(1) {
        Some(("#", number)) => format!("<c><v>{number}</v></c>"),
        Some(("@", days)) => format!("<c s=\"1\"><v>{days}</v></c>"),
        _ => format!("<c t=\"inlineStr\"><is><t>{text}</t></is></c>"),
    };
    let namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let mut sheet_elements = String::new();
    let mut relationships = String::new();
    for (n, rows) in sheets.iter().enumerate() {
        let rows: String = rows
            .iter()
            .map(|row| format!("<row>{}</row>", row.iter().map(cell).collect::<String>()))
            .collect();
        add_file(
            &format!("xl/worksheets/{n}.xml"),
            format!("<worksheet><sheetData>{rows}</sheetData></worksheet>"),
        );
        sheet_elements += &format!("<sheet name=\"S{n}\" sheetId=\"{n}\" r:id=\"r{n}\"/>");
        relationships += &format!(
            "<Relationship Id=\"r{n}\" Type=\"{namespace}/worksheet\" Target=\"worksheets/{n}.xml\"/>"
        );
    }
    let root = format!(
        "<Relationship Id=\"r\" Type=\"{namespace}/officeDocument\" Target=\"xl/workbook.xml\"/>"
    );
    add_file("_rels/.rels", format!("<Relationships>{root}</Relationships>"));
    add_file(
        "xl/workbook.xml",
        format!("<workbook xmlns:r=\"{namespace}\"><sheets>{sheet_elements}</sheets></workbook>"),
    );
    add_file(
        "xl/_rels/workbook.xml.rels",
        format!("<Relationships>{relationships}</Relationships>"),
    );
    add_file(
        "xl/styles.xml",
        "<styleSheet><cellXfs><xf numFmtId=\"0\"/><xf numFmtId=\"14\"/></cellXfs></styleSheet>"
            .into(),
    );
    zip.finish().unwrap().into_inner()
}

#[test]
fn workbook_is_read_from_the_sheet_with_the_requested_columns() {
    let headings: &[&str] = &["Order ID", "Amount", "Date"];
    let sheet: &[&[&str]] = &[
        &["January"],
        &[],
        headings,
        &["A1", "#1234.4999999999998", "@46389.9"],
        &["A2", "(20.00)", "@244745"],
    ];
    assert_eq!(
        read_entries(build_workbook(&[&[&["Cover"]], sheet]), &build_options()).unwrap(),
        EXPECTED_ENTRIES
    );

    let ambiguous_workbook = build_workbook(&[&[headings], sheet]);
    assert!(
        read_entries(&ambiguous_workbook, &build_options())
            .unwrap_err()
            .ends_with("choose one with `--sheet`: `S0`, `S1`")
    );
    assert_eq!(
        read_entries(
            &ambiguous_workbook,
            &ReadOptions { sheet: Some("s1".into()), ..build_options() }
        )
        .unwrap(),
        EXPECTED_ENTRIES
    );

    let read_with_key = |key| {
        read_entries(build_workbook(&[&[headings, &[key, "#5", "@25570"]]]), &build_options())
    };
    assert_eq!(read_with_key("#1042").unwrap(), ["1042 5 2027-01-02"]);
    assert!(read_with_key("#12345678901234500").unwrap_err().contains("has lost digits"));
}
