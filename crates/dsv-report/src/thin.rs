//! Cuts long sequences down to what a page can show.

/// At most `limit` of the items, evenly spread, with the first and the last. `limit` is 2 or more.
pub fn spread<T: Clone>(items: &[T], limit: usize) -> Vec<T> {
    if items.len() <= limit {
        return items.to_vec();
    }
    let pick = |index: usize| items[index * (items.len() - 1) / (limit - 1)].clone();
    (0..limit).map(pick).collect()
}

/// Keeps evenly spread items of a stream whose length is not known, with the first and the last.
pub struct Sieve<T> {
    limit: usize,
    stride: usize,
    seen: usize,
    kept: Vec<T>,
    last: Option<T>,
}

impl<T> Sieve<T> {
    /// A sieve that keeps at most `limit` items and the last.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            stride: 1,
            seen: 0,
            kept: Vec::new(),
            last: None,
        }
    }

    pub fn push(&mut self, item: T) {
        if self.kept.len() == self.limit && self.seen.is_multiple_of(self.stride) {
            self.kept = std::mem::take(&mut self.kept)
                .into_iter()
                .step_by(2)
                .collect();
            self.stride *= 2;
        }
        self.last = None;
        if self.seen.is_multiple_of(self.stride) {
            self.kept.push(item);
        } else {
            self.last = Some(item);
        }
        self.seen += 1;
    }

    /// The number of items pushed.
    pub fn seen(&self) -> usize {
        self.seen
    }

    pub fn into_vec(mut self) -> Vec<T> {
        self.kept.extend(self.last);
        self.kept
    }
}
