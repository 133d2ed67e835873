use super::normalise::to_ascii_digit;
use super::region::Region;

/// The number is in national form, and there is no default country.
#[derive(Debug, PartialEq, Eq)]
pub struct MissingCountryError;

/// Returns the number in Meta's format: the calling code and the national number, without a trunk prefix.
/// Returns `None` if `text` is not a phone number.
pub fn normalise_phone_number(
    text: &str,
    default_region: Option<&Region>,
) -> Result<Option<String>, MissingCountryError> {
    // Thai shops write further numbers after a slash, and a range of lines as 02-123-4567-8.
    let first_numbers = [text.split_once('/'), text.rsplit_once('-')].into_iter().flatten();
    let mut first_numbers =
        first_numbers.filter_map(|(first, _)| parse_single_number(first, default_region).ok()?);
    Ok(parse_single_number(text, default_region)?
        .or_else(|| first_numbers.find(|number| number.starts_with("66"))))
}

fn parse_single_number(
    text: &str,
    default_region: Option<&Region>,
) -> Result<Option<String>, MissingCountryError> {
    let Some(start) = text.find(|character| to_ascii_digit(character).is_some()) else {
        return Ok(None);
    };
    // A word or a comma starts an extension or a second number.
    let number = text[start..]
        .split(|character: char| character.is_alphabetic() || ",;#".contains(character))
        .next();
    let digits: String = number.unwrap_or_default().chars().filter_map(to_ascii_digit).collect();

    if text[..start].contains(['+', '＋']) {
        return Ok(parse_international_number(&digits));
    }
    if let Some(rest) = digits.strip_prefix("00") {
        // Thailand and its neighbours dial abroad with a third digit that picks the carrier.
        return Ok(
            parse_international_number(rest).or_else(|| parse_international_number(rest.get(1..)?))
        );
    }
    match default_region {
        Some(default_region) => Ok(parse_national_number(&digits, default_region)
            .or_else(|| parse_international_number(&digits))),
        None if digits.len() < 7 => Ok(None),
        None => parse_international_number(&digits).map(Some).ok_or(MissingCountryError),
    }
}

fn parse_international_number(digits: &str) -> Option<String> {
    let (region, rest) = Region::split_calling_code(digits)?;
    format_number(region, rest)
}

fn parse_national_number(digits: &str, default_region: &Region) -> Option<String> {
    let parse_with_calling_code =
        || format_number(default_region, digits.strip_prefix(default_region.calling_code)?);
    // Where national numbers have a trunk prefix, one that starts with the calling code is international.
    match default_region.trunk_prefix {
        Some(_) => parse_with_calling_code().or_else(|| format_number(default_region, digits)),
        None => format_number(default_region, digits).or_else(parse_with_calling_code),
    }
}

fn format_number(region: &Region, digits: &str) -> Option<String> {
    let has_valid_length = |number: &&str| region.number_lengths.contains(&number.len());
    let number = match region.trunk_prefix.and_then(|trunk| digits.strip_prefix(trunk)) {
        Some(stripped) if region.trunk_prefix == Some("0") => {
            Some(stripped).filter(has_valid_length)
        }
        // Other trunk prefixes, such as Russia's 8, may also be the first digit of the number itself.
        stripped => Some(digits).filter(has_valid_length).or(stripped.filter(has_valid_length)),
    };
    let number = number.filter(|number| has_valid_leading_digit(region, number))?;
    Some(format!("{}{number}", region.calling_code))
}

/// A wrong hash could match another person. The length check alone would accept a Thai mobile number that
/// lacks a digit as a fixed line, and one after "1." as a US number.
fn has_valid_leading_digit(region: &Region, number: &str) -> bool {
    match region.calling_code {
        "66" => number.len() == if number.starts_with(['6', '8', '9']) { 9 } else { 8 },
        "1" => !number.starts_with(['0', '1']),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use phonenumber::metadata::DATABASE;

    use super::super::region::REGIONS;
    use super::*;

    fn assert_normalised(text: &str, country: &str, expected: Option<&str>) {
        assert_eq!(
            normalise_phone_number(text, Region::find_by_code_or_name(country)).unwrap().as_deref(),
            expected,
            "{text}"
        );
    }

    #[test]
    fn thai_number_formats_normalise_to_one_value() {
        for text in [
            "089-765-4321",
            "897654321",
            "66897654321",
            "660897654321",
            "+66 (0)89 765 4321",
            "(+66) 89 765 4321",
            "0066897654321",
            "001 66 89 765 4321",
            "๐๘๙-๗๖๕-๔๓๒๑",
            "＋６６８９７６５４３２１",
            "โทร 089 765 4321 ต่อ 12",
            "tel:+66-89-765-4321",
            "089 765 4321, 081 111 2222",
            "089-765-4321 / 081-111-2222",
        ] {
            assert_normalised(text, "TH", Some("66897654321"));
        }
    }

    #[test]
    fn a_mobile_number_that_starts_like_the_calling_code_keeps_its_digits() {
        assert_normalised("066-123-4567", "TH", Some("66661234567"));
        assert_normalised("661234567", "TH", Some("66661234567"));
        assert_normalised("393 123 4567", "IT", Some("393931234567"));
    }

    #[test]
    fn number_range_yields_first_number_and_mistyped_number_is_omitted() {
        for text in ["02-123-4567-8", "02-123-4567/8"] {
            assert_normalised(text, "TH", Some("6621234567"));
        }
        for text in ["081-234-567", "1. 081-234-5678"] {
            assert_normalised(text, "TH", None);
        }
    }

    #[test]
    fn foreign_number_uses_its_own_dialling_plan() {
        assert_normalised("+39 06 1234 5678", "TH", Some("390612345678"));
        assert_normalised("+44 (0)20 7946 0958", "TH", Some("442079460958"));
        assert_normalised("819012345678", "TH", Some("819012345678"));
    }

    #[test]
    fn invalid_number_is_omitted() {
        for text in ["", "---", "n/a", "0", "00", "1234", "+", "+999 1234 5678", "08976543210000"] {
            assert_normalised(text, "TH", None);
        }
    }

    #[test]
    fn national_number_requires_a_default_country() {
        assert_eq!(normalise_phone_number("089-765-4321", None), Err(MissingCountryError));
        assert_normalised("66897654321", "", Some("66897654321"));
    }

    #[test]
    fn every_country_agrees_with_libphonenumber() {
        assert_eq!(REGIONS.len(), DATABASE.iter().filter(|plan| plan.id() != "001").count());
        for region in REGIONS.iter() {
            let plan = DATABASE.by_id(region.id).unwrap();
            assert_eq!(region.calling_code, plan.country_code().to_string());
            assert_eq!(region.trunk_prefix, plan.national_prefix());
            let kinds = [plan.descriptors().fixed_line(), plan.descriptors().mobile()];
            for example in kinds.into_iter().flatten().filter_map(|kind| kind.example()) {
                let expected = format!("{}{example}", region.calling_code);
                assert_normalised(
                    &format!("{}{example}", region.trunk_prefix.unwrap_or_default()),
                    region.id,
                    Some(&expected),
                );
                assert_normalised(&format!("+{expected}"), "TH", Some(&expected));
            }
        }
    }
}
