//! Joins the steps of one round into as few messages as possible.

use std::collections::HashMap;

use crate::plan::{Place, Step};

/// Makes round `number` of an algorithm from steps on single chunks that do not depend on each other.
///
/// Steps with the same sources and sinks become one step, so that their chunks share a message. Sends come
/// before receives. Each round lags a tile behind the one before, so that all rounds are under way at once.
pub(super) fn round(number: usize, steps: impl Iterator<Item = Step>) -> std::vec::IntoIter<Step> {
    let mut joined: Vec<Step> = Vec::new();
    let mut positions = HashMap::<[Vec<Place>; 2], usize>::new();
    for step in steps {
        let sources = step.sources.iter().map(|source| source.place).collect();
        let position = *positions
            .entry([sources, step.sinks.clone()])
            .or_insert(joined.len());
        match joined.get_mut(position) {
            Some(earlier) => earlier.add_chunks(step.chunks()),
            None => joined.push(step),
        }
    }
    for step in &mut joined {
        let receives = step.senders().next().is_some();
        step.lag = number + usize::from(receives);
    }
    joined.sort_by_key(|step| step.lag);
    joined.into_iter()
}
