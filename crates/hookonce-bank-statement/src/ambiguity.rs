use crate::Error;

/// A value as parsed under each of two conventions: decimal point or comma, day first or month first.
pub type Interpretations<T> = [Option<T>; 2];

/// Resolves the ambiguous values of one column, using the values that are valid under only one
/// convention.
pub struct AmbiguityResolver<T> {
    has_evidence: [bool; 2],
    /// Each ambiguous value, with the index of its entry.
    ambiguous_values: Vec<(usize, [T; 2])>,
    first_ambiguous: Option<(u64, String)>,
}

impl<T: Copy + PartialEq> AmbiguityResolver<T> {
    pub fn new() -> Self {
        Self { has_evidence: [false; 2], ambiguous_values: Vec::new(), first_ambiguous: None }
    }

    /// Records a value and returns a provisional interpretation, which [`Self::resolve_ambiguities`] may
    /// replace. Returns `None` if neither convention can parse it.
    pub fn add_value(
        &mut self,
        entry_index: usize,
        line: u64,
        text: &str,
        interpretations: Interpretations<T>,
    ) -> Option<T> {
        match interpretations {
            [Some(first), Some(second)] if first != second => {
                self.ambiguous_values.push((entry_index, [first, second]));
                self.first_ambiguous.get_or_insert_with(|| (line, text.into()));
            }
            [Some(_), None] => self.has_evidence[0] = true,
            [None, Some(_)] => self.has_evidence[1] = true,
            _ => {}
        }
        interpretations[0].or(interpretations[1])
    }

    /// Returns the final value of each ambiguous entry, or an error with `message` if the column does
    /// not determine one convention.
    pub fn resolve_ambiguities(
        self,
        message: &str,
    ) -> Result<impl Iterator<Item = (usize, T)>, Error> {
        if let Some((line, text)) =
            self.first_ambiguous.filter(|_| self.has_evidence[0] == self.has_evidence[1])
        {
            return Err(Error::from_value(line, &text, message));
        }
        let convention = usize::from(self.has_evidence[1]);
        Ok(self
            .ambiguous_values
            .into_iter()
            .map(move |(entry_index, interpretations)| (entry_index, interpretations[convention])))
    }
}
