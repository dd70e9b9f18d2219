//! Passes descriptors between the processes of one host.
//!
//! Each travels in a datagram to an abstract Unix socket, which has no name in any file system and so
//! does not outlive its process.

use crate::private::Private;
use crate::random::random;
use rsccl_os::descriptor;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Shows who sent a descriptor. Any process of the host can write to the socket.
pub type Token = [u8; 32];

/// It never blocks.
pub struct DescriptorSocket {
    socket: Private<OwnedFd>,
    /// What others send to.
    pub id: u64,
}

impl DescriptorSocket {
    pub fn bind() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?);
        let (socket, id) = (Private::open(open)?, u64::from_le_bytes(random()));
        net::bind(&socket, &address(id)?)?;
        Ok(Self { socket, id })
    }

    pub fn send(&self, to: u64, token: &Token, descriptor: BorrowedFd) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor]);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let (to, data) = (address(to)?, [IoSlice::new(token)]);
        net::sendmsg_addr(&self.socket, &to, &data, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next datagram, if any. It lacks its descriptor if this process has too many.
    pub fn receive(&self) -> io::Result<Option<(Token, io::Result<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut token) = (RecvAncillaryBuffer::new(&mut space), [0; 32]);
        let data = &mut [IoSliceMut::new(&mut token)];
        let receive =
            || Ok(net::recvmsg(&self.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC));
        match descriptor::open(receive)? {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            received => received?,
        };
        let passed = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok(Some((token, passed.ok_or_else(descriptor::limit_error))))
    }
}

impl AsFd for DescriptorSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn address(id: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("rsccl-{id:016x}").as_bytes())
}
