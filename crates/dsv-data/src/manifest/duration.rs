//! Durations as manifests write them.

/// Reads `PT00H01M17S`, `00:01:17`, `77.0` and `77,0`.
pub(super) fn seconds(text: &str) -> Option<f64> {
    let number = |text: &str| {
        let value = text.parse().or_else(|_| text.replace(',', ".").parse());
        value
            .ok()
            .filter(|value: &f64| value.is_finite() && *value >= 0.0)
    };
    let text = text.trim();
    let Some(mut rest) = text.strip_prefix("PT") else {
        return text
            .split(':')
            .try_fold(0.0, |total, part| Some(total * 60.0 + number(part)?));
    };
    let mut total = None;
    for (unit, length) in [('H', 3600.0), ('M', 60.0), ('S', 1.0)] {
        if let Some((count, after)) = rest.split_once(unit) {
            *total.get_or_insert(0.0) += number(count)? * length;
            rest = after;
        }
    }
    total.filter(|_| rest.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_spelling_gives_its_seconds() {
        for text in ["PT01H01M17S", "PT61M17S", "1:01:17", " 3677.0", "3677,0"] {
            assert_eq!(super::seconds(text), Some(3677.0), "{text}");
        }
        for text in ["", "PT", "PT5", "nan", "-1", "soon"] {
            assert_eq!(super::seconds(text), None, "{text}");
        }
    }
}
