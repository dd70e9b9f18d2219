//! How the members of a domain come to map each other's segments.
//!
//! A segment is a memfd, which has no name in any file system, so nothing outlives the processes.

use super::{Doorbell, Mapping, OwnDoorbell, ShmDomain};
use rsccl_core::schedule::Layout;
use rsccl_core::{Error, ErrorKind, Interrupt, Rank, Result, Roster};
use rsccl_net::{DescriptorSocket, Private, clock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

const ASK_INTERRUPT_EVERY: Duration = Duration::from_millis(20);
/// A full socket gives no sign when it has room again.
const RESEND_AFTER: Duration = Duration::from_millis(1);
const LAST_WORDS: Duration = Duration::from_secs(1);

/// This rank's segment, and the socket at which it awaits the others'.
pub struct Offer {
    segment: Private<OwnedFd>,
    pub socket: DescriptorSocket,
}

impl Offer {
    /// Reserves the pages now, so that running out of memory is an error and not a SIGBUS later.
    pub fn reserve(bytes: usize) -> io::Result<Self> {
        // Going past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
            return Err(Errno::FBIG.into());
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let segment = Private::open(|| Ok(fs::memfd_create("rsccl", flags)?))?;
        let allocate = || fs::fallocate(&segment, FallocateFlags::empty(), 0, bytes as u64);
        rustix::io::retry_on_intr(allocate)?;
        Ok(Self { segment, socket: DescriptorSocket::bind()? })
    }

    /// Trades segments with `members`, each given with its socket id.
    pub fn hand_over(
        self,
        roster: &Roster,
        members: &[(Rank, u64)],
        mut layout: Layout,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<(ShmDomain, OwnDoorbell)> {
        let failed = |cause: io::Error| {
            let action = "sharing memory with the other ranks of this host (a shared-memory size \
                          of 0 makes them use TCP)";
            Error::system(action, cause)
        };
        let bytes = layout.segment_bytes();
        let me = members.iter().position(|&(rank, _)| rank == roster.rank).expect("a member");
        let mut mappings: Vec<Option<Mapping>> = members.iter().map(|_| None).collect();
        let (own, doorbell) = self.trim_and_map(bytes).map_err(failed)?;
        mappings[me] = Some(own);

        let mut unsent: Vec<_> = members.iter().filter(|(rank, _)| *rank != roster.rank).collect();
        let (start, mut asked) = (clock::now(), Duration::ZERO);
        let mut refused = None;
        loop {
            for entry @ &(rank, socket_id) in std::mem::take(&mut unsent) {
                let proof = proof(roster, roster.rank, rank);
                let Err(cause) =
                    self.socket.send(socket_id, proof.as_bytes(), self.segment.as_fd())
                else {
                    continue;
                };
                match Errno::from_io_error(&cause) {
                    Some(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => unsent.push(entry),
                    Some(Errno::CONNREFUSED) => {
                        // It may be telling the group why, which `interrupt` would hear.
                        if clock::since(*refused.get_or_insert_with(clock::now))
                            < LAST_WORDS.min(timeout / 2)
                        {
                            unsent.push(entry);
                            continue;
                        }
                        let message = format!("rank {rank} left while the group was being set up");
                        return Err(Error::new(ErrorKind::PeerLost, message));
                    }
                    _ => return Err(failed(cause)),
                }
            }
            // Anything that does not prove its origin is dropped.
            for _ in 0..members.len() {
                let Some((token, segment)) = self.socket.receive().map_err(failed)? else { break };
                let is_from = |&(rank, _): &(Rank, u64)| proof(roster, rank, roster.rank) == token;
                if let Some(member) = members.iter().position(is_from) {
                    let segment = segment.map_err(failed)?;
                    mappings[member] =
                        Some(Mapping::shared(segment.as_fd(), bytes).map_err(failed)?);
                }
            }

            let missing = mappings.iter().position(Option::is_none).map(|member| &members[member]);
            let Some((awaited, _)) = missing.or(unsent.first().copied()) else { break };
            let waited = clock::since(start);
            if waited >= timeout {
                let message = format!("rank {awaited} did not share its memory in {timeout:.1?}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            if waited >= asked + ASK_INTERRUPT_EVERY {
                asked = waited;
                if interrupt() {
                    return Err(Error::interrupted());
                }
            }
            let pause = if unsent.is_empty() { ASK_INTERRUPT_EVERY } else { RESEND_AFTER };
            let mut socket = [PollFd::new(&self.socket, PollFlags::IN)];
            let _ = poll(&mut socket, Timespec::try_from(pause).ok().as_ref());
        }
        let mappings: Vec<_> = mappings.into_iter().flatten().collect();
        layout.segments = mappings.iter().map(Mapping::addr).collect();
        Ok((ShmDomain { layout, me, _mappings: mappings }, doorbell))
    }

    /// Gives back what the domain is too small to use, and rules out any further shrinking.
    fn trim_and_map(&self, bytes: usize) -> io::Result<(Mapping, OwnDoorbell)> {
        fs::ftruncate(&self.segment, bytes as u64)?;
        fs::fcntl_add_seals(&self.segment, SealFlags::SHRINK)?;
        let doorbell = Mapping::shared(self.segment.as_fd(), size_of::<Doorbell>())?;
        Ok((Mapping::shared(self.segment.as_fd(), bytes)?, OwnDoorbell::new(doorbell)))
    }
}

fn proof(roster: &Roster, from: Rank, to: Rank) -> blake3::Hash {
    blake3::keyed_hash(&roster.secret, format!("segment {} {from} {to}", roster.id).as_bytes())
}
