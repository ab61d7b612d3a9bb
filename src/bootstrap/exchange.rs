//! Passes an id through a store that strangers can read, such as PyTorch's.
//!
//! Each rank posts a request, and rank 0 posts an answer that only that rank can open. The two are the
//! messages of a Noise handshake, so reading both reveals nothing. If [`Config::token`] is set, a request
//! must have been made with the same token. Without a token, whoever can write to the store can post a
//! request of their own. So write every entry only if it is absent, and fail if another is there.
//!
//! ```
//! use ringfold::exchange::{IdIssuer, IdRequest};
//!
//! let config = ringfold::Config::default();
//! let request = IdRequest::new(1, &config)?; // on rank 1
//! let issuer = IdIssuer::new(true, &config)?; // on rank 0
//! let answer = issuer.answer(1, request.bytes())?;
//! assert_eq!(request.open(&answer)?, issuer.id()); // on rank 1
//! # Ok::<(), ringfold::Error>(())
//! ```

use std::fmt;

use super::config::{Config, SHORTEST_TOKEN};
use super::id::UniqueId;
use super::noise::Noise;
use super::secret::Secret;
use crate::types::error::{Error, Result};

/// Rank 0's side: it makes the id, and answers the requests for it.
#[derive(Debug)]
pub struct IdIssuer {
    id: UniqueId,
    token: Secret,
}

impl IdIssuer {
    /// Makes an id. If all ranks are on this host, pass `is_local`: then nothing listens beyond loopback and,
    /// without a token of 16 characters or more, only processes of the same user can join. Otherwise a shorter
    /// token is refused, because whoever reads the requests can test guesses.
    pub fn new(is_local: bool, config: &Config) -> Result<Self> {
        let id = if is_local {
            UniqueId::for_this_user(config)?
        } else if config.token_text().is_empty() || config.has_long_token() {
            UniqueId::with_config(config)?
        } else {
            return Err(Error::Invalid(format!(
                "on several hosts, RINGFOLD_TOKEN needs at least {SHORTEST_TOKEN} characters; make one with \
                 `openssl rand -hex 16`"
            )));
        };
        let token = Secret::from_token(config.token_text());
        Ok(Self { id, token })
    }

    /// The id, with which rank 0 joins.
    pub fn id(&self) -> UniqueId {
        self.id
    }

    /// The answer to the request of `rank`. It is no secret.
    pub fn answer(&self, rank: usize, request: &[u8]) -> Result<Vec<u8>> {
        let mut noise = Noise::responder(&self.token, &context(rank));
        noise.read(request).ok_or_else(|| {
            Error::Join(format!(
                "the request of rank {rank} was made with another RINGFOLD_TOKEN than rank 0's, by another \
                 release of Ringfold, or by a stranger"
            ))
        })?;
        noise.write(&self.id.to_bytes()).ok_or_else(no_randomness)
    }
}

/// Another rank's side: it asks for the id, and opens the answer.
pub struct IdRequest {
    rank: usize,
    noise: Noise,
    bytes: Vec<u8>,
}

impl IdRequest {
    /// Makes the request of `rank`, with a fresh key.
    pub fn new(rank: usize, config: &Config) -> Result<Self> {
        let token = Secret::from_token(config.token_text());
        let mut noise = Noise::initiator(&token, &context(rank));
        let bytes = noise.write(&[]).ok_or_else(no_randomness)?;
        Ok(Self { rank, noise, bytes })
    }

    /// What to post for rank 0. It is no secret.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The id in rank 0's answer. It fails if rank 0 answered another request.
    pub fn open(mut self, answer: &[u8]) -> Result<UniqueId> {
        let bytes = self.noise.read(answer).and_then(|id| id.try_into().ok());
        bytes.map(UniqueId::from_bytes).ok_or_else(|| {
            Error::Join(format!(
                "the answer to rank {0} was meant for another process: somebody else has taken the place \
                 of rank {0}, or of rank 0",
                self.rank
            ))
        })
    }
}

impl fmt::Debug for IdRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdRequest")
            .field("rank", &self.rank)
            .finish_non_exhaustive()
    }
}

fn context(rank: usize) -> Vec<u8> {
    format!("a Ringfold id for rank {rank}").into_bytes()
}

fn no_randomness() -> Error {
    Error::System("could not get random bytes for a key".to_owned().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_token(token: &str) -> Config {
        let mut config = Config::default();
        config.set("TOKEN", token).unwrap();
        config
    }

    #[test]
    fn only_the_rank_that_asked_can_open_the_answer() {
        let config = Config::default();
        let issuer = IdIssuer::new(true, &config).unwrap();
        let [first, second] = [(); 2].map(|()| IdRequest::new(1, &config).unwrap());
        let answer = issuer.answer(1, first.bytes()).unwrap();
        let id = issuer.id().to_bytes();
        let public = [first.bytes(), &answer].concat();
        assert!(
            id.windows(6)
                .all(|part| !public.windows(6).any(|it| it == part))
        );
        assert!(issuer.answer(2, first.bytes()).is_err());
        let error = second.open(&answer).unwrap_err().to_string();
        assert!(error.contains("taken the place of rank 1"), "{error}");
        assert_eq!(first.open(&answer).unwrap(), issuer.id());
    }

    #[test]
    fn a_short_token_is_refused_for_several_hosts() {
        let error = IdIssuer::new(false, &with_token("test")).unwrap_err();
        assert!(error.to_string().contains("16 characters"), "{error}");
    }

    #[test]
    fn a_token_on_either_side_must_be_on_both() {
        for (ours, theirs) in [("a", "a"), ("a", "b"), ("a", ""), ("", "a")] {
            let issuer = IdIssuer::new(true, &with_token(ours)).unwrap();
            let request = IdRequest::new(3, &with_token(theirs)).unwrap();
            assert_eq!(issuer.answer(3, request.bytes()).is_ok(), ours == theirs);
        }
    }
}
