//! A line of the report.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grade {
    Good,
    /// Worth knowing, but nothing is broken.
    Note,
    Problem,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub grade: Grade,
    pub topic: String,
    pub fact: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn good(topic: &str, fact: impl ToString) -> Self {
        Self {
            grade: Grade::Good,
            topic: topic.into(),
            fact: fact.to_string(),
            remedy: None,
        }
    }

    pub fn note(topic: &str, fact: impl ToString, remedy: &str) -> Self {
        Self {
            grade: Grade::Note,
            remedy: Some(remedy.into()),
            ..Self::good(topic, fact)
        }
    }

    pub fn problem(topic: &str, fact: impl ToString, remedy: &str) -> Self {
        Self {
            grade: Grade::Problem,
            ..Self::note(topic, fact, remedy)
        }
    }
}
