//! Normalises each kind of personal data for hashing. `None` means that the text is invalid for that kind.

use jiff::civil::Date;

use super::region::Region;

const US_STATES: &str = "al:alabama ak:alaska az:arizona ar:arkansas ca:california co:colorado ct:connecticut \
    de:delaware dc:districtofcolumbia fl:florida ga:georgia hi:hawaii id:idaho il:illinois in:indiana ia:iowa ks:kansas \
    ky:kentucky la:louisiana me:maine md:maryland ma:massachusetts mi:michigan mn:minnesota ms:mississippi mo:missouri \
    mt:montana ne:nebraska nv:nevada nh:newhampshire nj:newjersey nm:newmexico ny:newyork nc:northcarolina \
    nd:northdakota oh:ohio ok:oklahoma or:oregon pa:pennsylvania ri:rhodeisland sc:southcarolina sd:southdakota \
    tn:tennessee tx:texas ut:utah vt:vermont va:virginia wa:washington wv:westvirginia wi:wisconsin wy:wyoming";

const BUDDHIST_ERA_OFFSET: i16 = 543;

/// The ASCII form of an ASCII, Thai, Lao or full-width digit.
pub fn to_ascii_digit(character: char) -> Option<char> {
    ['0', '๐', '໐', '０']
        .into_iter()
        .find_map(|zero| char::from_digit((character as u32).checked_sub(zero as u32)?, 10))
}

fn normalise_digits(text: &str) -> String {
    text.chars().map(|character| to_ascii_digit(character).unwrap_or(character)).collect()
}

pub fn normalise_email(text: &str) -> Option<String> {
    let (user, domain) = text.split_once('@')?;
    let is_valid =
        !user.is_empty() && domain.trim_matches('.').contains('.') && !domain.contains('@');
    (is_valid && !text.contains(char::is_whitespace)).then(|| text.to_lowercase())
}

/// Lower case without punctuation or emoji. A space between words stays, as in Meta's business SDKs.
pub fn normalise_name(text: &str) -> Option<String> {
    let filtered: String = text
        .to_lowercase()
        .chars()
        .filter(|&character| is_word_character(character) || character.is_whitespace())
        .collect();
    Some(filtered.split_whitespace().collect::<Vec<_>>().join(" ")).filter(|name| !name.is_empty())
}

// Accents and the tone marks of Thai and its neighbours are not "alphabetic", yet they are part of the word.
fn is_word_character(character: char) -> bool {
    character.is_alphanumeric()
        || matches!(character, '\u{300}'..='\u{36f}' | '\u{e47}'..='\u{e4e}' | '\u{ec8}'..='\u{ece}')
        || matches!(character, '\u{93c}' | '\u{94d}' | '\u{1037}'..='\u{103a}')
        || matches!(character, '\u{17c9}'..='\u{17d3}' | '\u{3099}' | '\u{309a}')
}

pub fn normalise_location(text: &str) -> Option<String> {
    Some(normalise_name(text)?.replace(' ', ""))
}

pub fn normalise_state(text: &str) -> Option<String> {
    let state_name = normalise_location(text)?;
    let us_state = US_STATES
        .split(' ')
        .filter_map(|pair| pair.split_once(':'))
        .find(|(_, name)| *name == state_name);
    Some(us_state.map_or(state_name, |(code, _)| code.into()))
}

pub fn normalise_postcode(text: &str) -> Option<String> {
    let text = normalise_digits(text);
    match text.split_once('-') {
        // Only a US ZIP+4 code drops its suffix: a Japanese 150-0002 keeps all its digits.
        Some((zip, plus)) if zip.len() == 5 && plus.len() == 4 => normalise_location(zip),
        _ => normalise_location(&text),
    }
}

pub fn normalise_country(text: &str) -> Option<String> {
    Region::find_by_code_or_name(text).map(|region| region.id.to_lowercase())
}

pub fn normalise_gender(text: &str) -> Option<String> {
    match text.to_lowercase().as_str() {
        "f" | "female" | "woman" | "หญิง" => Some("f".into()),
        "m" | "male" | "man" | "ชาย" => Some("m".into()),
        _ => None,
    }
}

/// `YYYYMMDD` in the common era. Where day and month could be swapped, the default country decides.
pub fn normalise_birth_date(
    text: &str,
    default_region: Option<&Region>,
    current_year: i16,
) -> Option<String> {
    let text = normalise_digits(text.split('T').next()?);
    let parts: Vec<&str> = text.split(['-', '/', '.', ' ']).collect();
    let parse_date = |year: &str, month: &str, day: &str| {
        let year: i16 = year.parse().ok()?;
        let year = if year > current_year { year - BUDDHIST_ERA_OFFSET } else { year };
        Date::new(year, month.parse().ok()?, day.parse().ok()?)
            .ok()
            .filter(|_| (1900..=current_year).contains(&year))
    };
    let parsed_date = match parts[..] {
        [digits] if digits.len() == 8 => {
            parse_date(digits.get(..4)?, digits.get(4..6)?, digits.get(6..)?)
        }
        [year, month, day] if year.len() == 4 => parse_date(year, month, day),
        [first, second, year] => {
            match (parse_date(year, second, first), parse_date(year, first, second)) {
                (Some(day_first), Some(month_first)) if day_first != month_first => {
                    Some(if default_region?.id == "US" { month_first } else { day_first })
                }
                (day_first, month_first) => day_first.or(month_first),
            }
        }
        _ => None,
    };
    Some(parsed_date?.strftime("%Y%m%d").to_string())
}

/// An `fbc` or `fbp` cookie, `fb.<index>.<milliseconds>.<id>`, which must reach Meta unchanged.
pub fn validate_cookie(text: &str) -> Option<String> {
    let parts: Vec<&str> = text.splitn(4, '.').collect();
    let is_number = |part: &str| part.parse::<u64>().is_ok();
    matches!(parts[..], ["fb", index, time, id] if is_number(index) && is_number(time) && !id.is_empty())
        .then(|| text.into())
}
