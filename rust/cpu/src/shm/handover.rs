//! How the members of a domain come to map each other's segments.
//!
//! A segment is a memfd, and travels in a datagram to an abstract Unix socket. Neither has a name
//! in any file system, so nothing outlives the processes.

use super::{Doorbell, Mapping, OwnDoorbell, ShmDomain};
use rsccl_core::schedule::Layout;
use rsccl_core::{Error, ErrorKind, Interrupt, Rank, Result, Roster};
use rsccl_net::{Private, clock};
use rsccl_os::descriptor;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Resource, getrlimit};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

const ASK_INTERRUPT_EVERY: Duration = Duration::from_millis(20);
/// A full socket gives no sign when it has room again.
const RESEND_AFTER: Duration = Duration::from_millis(1);
const LAST_WORDS: Duration = Duration::from_millis(200);

/// This rank's segment, and the socket at which it awaits the others'.
pub struct Offer {
    segment: Private<OwnedFd>,
    socket: Private<OwnedFd>,
    pub socket_id: u64,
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

        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?);
        let (socket, socket_id) = (Private::open(open)?, u64::from_le_bytes(rsccl_net::random()));
        net::bind(&socket, &address(socket_id)?)?;
        Ok(Self { segment, socket, socket_id })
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
                match self.send(socket_id, &proof(roster, roster.rank, rank)) {
                    Ok(()) => {}
                    Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => unsent.push(entry),
                    Err(Errno::CONNREFUSED) => {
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
                    Err(cause) => return Err(failed(cause.into())),
                }
            }
            // Anything that does not prove its origin is dropped.
            for _ in 0..members.len() {
                let Some((token, segment)) = self.receive().map_err(failed)? else { break };
                let is_from = |&(rank, _): &(Rank, u64)| proof(roster, rank, roster.rank) == token;
                if let Some(member) = members.iter().position(is_from) {
                    let segment = segment.ok_or_else(|| failed(descriptor::limit_error()))?;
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

    fn send(&self, socket_id: u64, proof: &blake3::Hash) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, segment) = (SendAncillaryBuffer::new(&mut space), [self.segment.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&segment));
        let (to, data) = (address(socket_id)?, [IoSlice::new(proof.as_bytes())]);
        net::sendmsg_addr(&self.socket, &to, &data, &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// The next datagram, if any. It lacks its descriptor if this process has too many.
    fn receive(&self) -> io::Result<Option<([u8; 32], Option<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut token) = (RecvAncillaryBuffer::new(&mut space), [0; 32]);
        let data = &mut [IoSliceMut::new(&mut token)];
        let receive =
            || Ok(net::recvmsg(&self.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC));
        match descriptor::open(receive)? {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            received => received?,
        };
        let segment = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok(Some((token, segment)))
    }
}

fn address(socket_id: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("rsccl-{socket_id:016x}").as_bytes())
}

fn proof(roster: &Roster, from: Rank, to: Rank) -> blake3::Hash {
    blake3::keyed_hash(&roster.secret, format!("segment {} {from} {to}", roster.id).as_bytes())
}
