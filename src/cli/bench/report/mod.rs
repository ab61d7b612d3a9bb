//! The figures of a run. A [`Report`] is the JSON document, and the table and the plot are made from it.

mod document;
pub mod live;
pub mod machine;
mod plot;
mod record;
pub mod statistics;
pub mod table;

pub use document::{Against, Report, Timing};
pub use record::Record;
