use std::str::FromStr;

use rust_decimal::Decimal;

use crate::ambiguity::Interpretations;
use crate::cell::normalize_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecimalMark {
    Point,
    Comma,
}

impl FromStr for DecimalMark {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "point" | "." => Ok(Self::Point),
            "comma" | "," => Ok(Self::Comma),
            _ => Err("write `point` for 1,234.50 or `comma` for 1.234,50"),
        }
    }
}

const CURRENCY_SYMBOLS: [(&str, &str); 16] = [
    ("฿", "THB"),
    ("บาท", "THB"),
    ("บ.", "THB"),
    ("baht", "THB"),
    ("us$", "USD"),
    ("nt$", "TWD"),
    ("r$", "BRL"),
    ("$", "USD"),
    ("€", "EUR"),
    ("£", "GBP"),
    ("¥", "JPY"),
    ("円", "JPY"),
    ("₹", "INR"),
    ("₫", "VND"),
    ("₭", "LAK"),
    ("₩", "KRW"),
];

const CURRENCY_CODES: &str = "THB USD EUR GBP JPY TWD CNY HKD KRW SGD MYR IDR PHP VND LAK KHR MMK INR AUD NZD CAD CHF BRL SEK NOK DKK";

pub struct ParsedAmount {
    pub interpretations: Interpretations<Decimal>,
    pub currency: Option<&'static str>,
}

/// Parses an amount with its sign and currency, under both decimal marks or only under `mark` if given.
pub fn parse_amount(text: &str, mark: Option<DecimalMark>) -> Option<ParsedAmount> {
    let text = normalize_text(text);
    let Some(first_digit_index) = text.find(|character: char| character.is_ascii_digit()) else {
        // The accounting format shows zero as a dash.
        let (_, currency) = parse_affixes(&text, "").filter(|_| text.contains('-'))?;
        return Some(ParsedAmount { interpretations: [Some(Decimal::ZERO); 2], currency });
    };
    let start = text[..first_digit_index]
        .strip_suffix(['.', ','])
        .filter(|before| !before.ends_with('บ'))
        .map_or(first_digit_index, str::len);
    let end = text.rfind(|character: char| character.is_ascii_digit())? + 1;
    // Thai shops write a whole price as "590.-".
    let after = &text[end..];
    let after = after.strip_prefix(".-").or(after.strip_prefix(",-")).unwrap_or(after);
    let (negative, currency) = parse_affixes(&text[..start], after)?;
    let parse_with_mark = |candidate: DecimalMark| {
        let number = parse_number(&text[start..end], candidate)
            .filter(|_| mark.is_none_or(|mark| mark == candidate))?;
        Some(if negative { -number } else { number })
    };
    Some(ParsedAmount {
        interpretations: [parse_with_mark(DecimalMark::Point), parse_with_mark(DecimalMark::Comma)],
        currency,
    })
}

fn parse_affixes(before: &str, after: &str) -> Option<(bool, Option<&'static str>)> {
    if before.is_empty() && after.is_empty() {
        return Some((false, None));
    }
    let mut rest = format!("{before} {after}").to_lowercase();
    let mut remove_affix = |mark: &str| {
        rest.find(mark).map(|index| rest.replace_range(index..index + mark.len(), "")).is_some()
    };
    let symbol =
        CURRENCY_SYMBOLS.iter().find(|(symbol, _)| remove_affix(symbol)).map(|(_, code)| *code);
    let code = CURRENCY_CODES.split(' ').find(|code| remove_affix(&code.to_lowercase()));
    let negative = remove_affix("-")
        || remove_affix("dr")
        || (before.contains('(') && remove_affix("(") && remove_affix(")"));
    let is_positive_mark = matches!(rest.trim(), "+" | "cr") && !negative;
    (rest.trim().is_empty() || is_positive_mark).then_some((negative, code.or(symbol)))
}

fn parse_number(text: &str, mark: DecimalMark) -> Option<Decimal> {
    let (decimal, thousands) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    let (whole, fraction) = text.split_once(decimal).unwrap_or((text, ""));
    let groups: Vec<&str> = whole.split([thousands, ' ', '\'']).collect();
    let well_grouped = match groups[..] {
        // Indian amounts have groups of two before the last.
        [first, ref middle @ .., last] => {
            (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && middle.iter().all(|group| matches!(group.len(), 2 | 3))
                && last.len() == 3
        }
        _ => true,
    };
    let digits = groups.concat() + fraction;
    if !well_grouped || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let exact = Decimal::try_from_i128_with_scale(
        digits.parse().ok()?,
        u32::try_from(fraction.len()).ok()?,
    )
    .ok()?;
    Some(round_to_spreadsheet_precision(exact))
}

/// Removes floating-point error, as a spreadsheet's display does: 0.30000000000000004 becomes 0.3.
fn round_to_spreadsheet_precision(number: Decimal) -> Decimal {
    if number.scale() > 6 { number.round_sf(15).unwrap_or(number).normalize() } else { number }
}
