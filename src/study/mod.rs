//! Lists, draws and predicts the cost of plans, your own or built-in ones. `ringfold explain` prints the same.
//!
//! ```
//! use ringfold::plan::{Form, Place, Plan, Step, Topology, check};
//! use ringfold::{Collective, study::Explanation};
//!
//! // Rank 0 sends its buffer to rank 1.
//! let plans = vec![
//!     Plan::new(1, [Step::on(0).read(Place::Input).write(Place::Output).send(1)]),
//!     Plan::new(1, [Step::on(0).receive(0, Form::Term).write(Place::Output)]),
//! ];
//! let proof = check(Collective::Broadcast, 0, &Topology::one_host(2), plans)?;
//!
//! let explanation = Explanation::of_proof("hand-over", &proof);
//! assert!(explanation.to_string().contains("chunk 0: rank 0 → output"));
//! assert!(explanation.svg()?.starts_with("<svg"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! To time a proof's plans beside the built-in ones, see `ringfold::bench`.

mod explanation;
mod picture;
mod subject;
mod text;
pub mod units;

pub use explanation::Explanation;
pub use picture::svg::COLOURS;
