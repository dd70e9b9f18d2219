//! How the two ends of a connection prove that they know a secret, without sending it.
//!
//! ```text
//! dialer:   greeting, claim
//! acceptor: greeting, proof
//! dialer:   proof
//! ```
//!
//! A greeting is a magic number, a version and a nonce. A proof is a keyed hash of the sender's
//! role, both greetings and the claim. The layout must never change: it is how versions tell each
//! other apart.

use crate::random;
use rsccl_core::Rank;
use std::io::{self, Read, Write};
use std::ops::Range;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Ranks work together only if this is equal. Builds between two releases share a version, so raise
/// the protocol's number with any change to what ranks send each other.
pub const WIRE_VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");
const _: () = assert!(WIRE_VERSION.len() <= VERSION_FIELD.end - VERSION_FIELD.start);

pub type Secret = [u8; 32];

const MAGIC: &[u8; 8] = b"rsccl\0\r\n";
const VERSION_FIELD: Range<usize> = 8..32;
const GREETING: usize = VERSION_FIELD.end + 16;
const HELLO: usize = GREETING + 32;
const PROOF: usize = 32;

/// Who the dialer says it is, and whom it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub group: u128,
    pub from: Rank,
    pub to: Rank,
}

/// Why a handshake failed. An acceptor drops the connection and carries on.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the other end does not belong to this job")]
    Stranger,
    /// Given only once the other end has proved that it belongs.
    #[error(
        "the other end runs rsccl {0} and this one {WIRE_VERSION}; all ranks need the same version"
    )]
    Version(String),
}

/// One end of a handshake. It never reads past the handshake's last byte.
pub struct Handshake {
    stage: Stage,
    /// The dialer's greeting and claim, then the acceptor's greeting.
    transcript: Vec<u8>,
    secret: Secret,
    version: &'static str,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Stage {
    AwaitHello,
    AwaitAnswer,
    AwaitProof,
    /// With the place of the other end's greeting in the transcript.
    Proved(usize),
}

#[derive(Clone, Copy)]
enum Role {
    Dialer,
    Acceptor,
}

impl Handshake {
    pub fn dial(claim: Claim, secret: &Secret) -> Self {
        Self::dial_as(WIRE_VERSION, claim, secret)
    }

    pub fn accept() -> Self {
        Self {
            stage: Stage::AwaitHello,
            transcript: Vec::new(),
            secret: [0; 32],
            version: WIRE_VERSION,
            incoming: Vec::new(),
            outgoing: Vec::new(),
        }
    }

    /// Lets tests stand in for another release.
    #[doc(hidden)]
    pub fn dial_as(version: &'static str, claim: Claim, secret: &Secret) -> Self {
        let mut hello = greeting(version);
        hello.extend(claim.group.to_le_bytes());
        hello.extend((claim.from as u64).to_le_bytes());
        hello.extend((claim.to as u64).to_le_bytes());
        Self {
            stage: Stage::AwaitAnswer,
            transcript: hello.clone(),
            secret: *secret,
            version,
            incoming: Vec::new(),
            outgoing: hello,
        }
    }

    /// Whether to wait for the socket to be writable rather than readable.
    pub fn wants_write(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Goes on until `stream` would block, which gives `None`, or the claim is proved.
    ///
    /// An acceptor asks `secret_for` about the dialer's claim, which nothing backs yet; `None`
    /// refuses it. A dialer never calls it.
    pub fn advance(
        &mut self,
        mut stream: impl Read + Write,
        secret_for: impl Fn(&Claim) -> Option<Secret>,
    ) -> Result<Option<Claim>, Refusal> {
        loop {
            match self.step(&mut stream, &secret_for) {
                Ok(None) => {}
                Err(Refusal::Io(error)) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(Refusal::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(None);
                }
                finished => return finished,
            }
        }
    }

    fn step(
        &mut self,
        stream: &mut (impl Read + Write),
        secret_for: &impl Fn(&Claim) -> Option<Secret>,
    ) -> Result<Option<Claim>, Refusal> {
        if self.wants_write() {
            let written = stream.write(&self.outgoing)?;
            self.outgoing.drain(..written);
            return Ok(None);
        }
        match self.stage {
            Stage::AwaitHello => {
                self.transcript = self.read(stream, HELLO)?;
                let secret = self.transcript.starts_with(MAGIC).then(|| secret_for(&self.claim()));
                self.secret = secret.flatten().ok_or(Refusal::Stranger)?;
                self.outgoing = greeting(self.version);
                self.transcript.extend(&self.outgoing);
                self.outgoing.extend(self.proof(Role::Acceptor).as_bytes());
                self.stage = Stage::AwaitProof;
            }
            Stage::AwaitAnswer => {
                let answer = self.read(stream, GREETING + PROOF)?;
                self.transcript.extend(&answer[..GREETING]);
                self.verify(Role::Acceptor, &answer[GREETING..])?;
                self.outgoing.extend(self.proof(Role::Dialer).as_bytes());
                self.stage = Stage::Proved(HELLO);
            }
            Stage::AwaitProof => {
                let proof = self.read(stream, PROOF)?;
                self.verify(Role::Dialer, &proof)?;
                self.stage = Stage::Proved(0);
            }
            Stage::Proved(theirs) => {
                let version = String::from_utf8_lossy(&self.transcript[theirs..][VERSION_FIELD]);
                return match version.trim_end_matches('\0') {
                    same if same == self.version => Ok(Some(self.claim())),
                    other => Err(Refusal::Version(other.into())),
                };
            }
        }
        Ok(None)
    }

    fn read(&mut self, stream: &mut impl Read, length: usize) -> io::Result<Vec<u8>> {
        let missing = length - self.incoming.len();
        if stream.take(missing as u64).read_to_end(&mut self.incoming)? < missing {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end hung up"));
        }
        Ok(std::mem::take(&mut self.incoming))
    }

    fn claim(&self) -> Claim {
        let field = |at: usize| {
            let bytes = self.transcript[GREETING + at..].first_chunk().expect("a whole hello");
            u64::from_le_bytes(*bytes)
        };
        let group = u128::from(field(0)) | u128::from(field(8)) << 64;
        Claim { group, from: field(16) as Rank, to: field(24) as Rank }
    }

    fn proof(&self, role: Role) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        hasher.update(&[role as u8]).update(&self.transcript).finalize()
    }

    fn verify(&self, role: Role, proof: &[u8]) -> Result<(), Refusal> {
        // Hashes compare in constant time.
        (self.proof(role) == *proof).then_some(()).ok_or(Refusal::Stranger)
    }
}

fn greeting(version: &str) -> Vec<u8> {
    let mut bytes = [MAGIC, version.as_bytes()].concat();
    bytes.resize(VERSION_FIELD.end, 0);
    bytes.extend(random::<16>());
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::os::unix::net::UnixStream;

    const CLAIM: Claim = Claim { group: 7 << 100 | 9, from: 3, to: 5 };
    const SECRET: Secret = [42; 32];

    type End = Result<Option<Claim>, Refusal>;

    fn pair() -> (UnixStream, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        far.set_nonblocking(true).unwrap();
        (near, far)
    }

    /// Relays one byte at a time, and flips the one at `corrupt`. Also returns all that was sent.
    fn run(dialer: Handshake, corrupt: Option<usize>) -> ([End; 2], Vec<u8>) {
        let mut ends = [(dialer, pair()), (Handshake::accept(), pair())];
        let mut results = [Ok(None), Ok(None)];
        let mut wire = Vec::new();
        for side in [0, 1].repeat(400) {
            let (handshake, (socket, tap)) = &mut ends[side];
            if matches!(results[side], Ok(None)) {
                results[side] = handshake.advance(&*socket, |_| Some(SECRET));
            }
            let mut byte = [0];
            if tap.read(&mut byte).is_ok() {
                byte[0] ^= u8::from(corrupt == Some(wire.len()));
                wire.extend(byte);
                ends[1 - side].1.1.write_all(&byte).unwrap();
            }
        }
        (results, wire)
    }

    #[test]
    fn both_ends_agree_and_the_secret_stays_off_the_wire() {
        let (results, wire) = run(Handshake::dial(CLAIM, &SECRET), None);
        assert!(matches!(results, [Ok(Some(CLAIM)), Ok(Some(CLAIM))]));
        assert!(!wire.windows(8).any(|bytes| bytes == &SECRET[..8]));
    }

    #[test]
    fn another_secret_is_refused() {
        let (results, _) = run(Handshake::dial(CLAIM, &[1; 32]), None);
        assert!(matches!(results, [Err(Refusal::Stranger), Ok(None)]));
    }

    #[test]
    fn both_ends_learn_of_differing_versions() {
        let ([dialer, acceptor], _) = run(Handshake::dial_as("0.0.1", CLAIM, &SECRET), None);
        assert!(matches!(dialer, Err(Refusal::Version(theirs)) if theirs == WIRE_VERSION));
        assert!(acceptor.unwrap_err().to_string().contains("runs rsccl 0.0.1"));
    }

    #[test]
    fn a_recorded_handshake_cannot_be_played_again() {
        let (_, wire) = run(Handshake::dial(CLAIM, &SECRET), None);
        let (socket, mut tap) = pair();
        tap.write_all(&[&wire[..HELLO], &wire[wire.len() - PROOF..]].concat()).unwrap();
        let result = Handshake::accept().advance(&socket, |_| Some(SECRET));
        assert!(matches!(result, Err(Refusal::Stranger)));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn no_changed_byte_is_accepted(at in 0..HELLO + GREETING + 2 * PROOF) {
            let ([_, acceptor], _) = run(Handshake::dial(CLAIM, &SECRET), Some(at));
            prop_assert!(matches!(acceptor, Ok(None) | Err(Refusal::Stranger)));
        }
    }
}
