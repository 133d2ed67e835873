//! Countries and their dialling plans.
//!
//! A phone library would load every country's patterns in order to validate numbers. Meta only requires
//! adding the calling code and removing the trunk prefix.

use std::sync::LazyLock;

#[derive(Debug)]
pub struct Region {
    /// ISO 3166-1 alpha-2, in capitals.
    pub id: &'static str,
    pub calling_code: &'static str,
    /// The prefix that is dialled before a national number inside the country.
    pub trunk_prefix: Option<&'static str>,
    pub number_lengths: Vec<usize>,
    name: &'static str,
}

pub static REGIONS: LazyLock<Vec<Region>> = LazyLock::new(|| {
    include_str!("regions.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(parse_region)
        .collect()
});

const COUNTRY_ALIASES: [(&str, &str); 7] = [
    ("ไทย", "TH"),
    ("ประเทศไทย", "TH"),
    ("tha", "TH"),
    ("usa", "US"),
    ("united states of america", "US"),
    ("uk", "GB"),
    ("south korea", "KR"),
];

fn parse_region(line: &'static str) -> Option<Region> {
    let mut fields = line.splitn(5, ' ');
    Some(Region {
        id: fields.next()?,
        calling_code: fields.next()?,
        trunk_prefix: Some(fields.next()?).filter(|trunk| *trunk != "-"),
        number_lengths: fields
            .next()?
            .split(',')
            .map(|length| length.parse().ok())
            .collect::<Option<_>>()?,
        name: fields.next()?,
    })
}

impl Region {
    /// Finds a country by its code or its name.
    pub fn find_by_code_or_name(text: &str) -> Option<&'static Region> {
        let text = COUNTRY_ALIASES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(text))
            .map_or(text, |(_, id)| id);
        REGIONS.iter().find(|region| {
            region.id.eq_ignore_ascii_case(text) || region.name.eq_ignore_ascii_case(text)
        })
    }

    /// Splits an international number into its country and the rest. No calling code starts with another.
    pub fn split_calling_code(digits: &str) -> Option<(&'static Region, &str)> {
        REGIONS.iter().find_map(|region| Some((region, digits.strip_prefix(region.calling_code)?)))
    }
}
