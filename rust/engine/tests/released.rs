//! The names, signatures, fields and variants of release 0.1.0. A change that stops this file from
//! compiling breaks someone's program.

#![allow(clippy::type_complexity)]

use rsccl_engine::nvshmem::Heap;
use rsccl_engine::*;
use std::net::TcpListener;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

type Stop<'a> = &'a dyn Fn() -> bool;
type Id = [u8; 128];

macro_rules! pin {
    ($($name:expr => $type:ty;)*) => { $(const _: $type = $name;)* };
}

pin! {
    Group::from_env => fn(Duration, Options) -> Result<Group>;
    Group::join => fn(Arc<dyn Store>, Membership, Duration, Options) -> Result<Group>;
    Group::subset => fn(&Group, &str, &[Rank]) -> Result<Option<Membership>>;
    Group::shrink => fn(&Group, &[Rank], Duration, Options) -> Result<Group>;
    Group::membership => fn(&Group) -> &Membership;
    [Group::rank, Group::size] => [fn(&Group) -> usize; 2];
    Group::timeout => fn(&Group) -> Duration;
    [Group::set_timeout, Group::extend_timeout] => [fn(&Group, Duration); 2];
    [Group::enable_timing, Group::close, Group::abort] => [fn(&Group); 3];
    Group::sequence_number => fn(&Group) -> u64;
    Group::failure => fn(&Group) -> Option<&Error>;
    Group::is_usable => fn(&Group) -> bool;
    Group::describe => fn(&Group) -> String;
    Group::gpu => fn(&Group) -> Option<i32>;
    Group::prepare_gpu => fn(&Group, i32) -> Result<()>;
    Group::allocate_peer_memory => fn(&Group, i32, usize) -> Result<Arc<Region>>;
    Group::gpu_hardware => fn(&Group, i32) -> Result<String>;
    Group::connect_gpu => fn(&Group, i32) -> Result<usize>;
    Group::gpu_stream => fn(&Group, i32) -> Result<Stream>;
    Group::register_memory => fn(&Group, i32, Range<usize>, bool) -> Result<()>;
    Group::deregister_memory => fn(&Group, usize) -> Result<()>;
    Group::add_abort_hook => fn(&Group, i64, fn());
    Group::remove_abort_hook => fn(&Group, i64);
    Group::before_gpu_release => fn(&Group, fn());
    Group::submit => unsafe fn(&Group, &mut [Op], &Call) -> Result<Option<Work>>;
    Group::all_reduce => fn(&Group, &mut [f32], ReduceOp) -> Result<()>;
    Group::reduce => fn(&Group, &mut [f64], ReduceOp, Rank) -> Result<()>;
    [Group::broadcast, Group::recv] => [fn(&Group, &mut [u8], Rank) -> Result<()>; 2];
    [Group::all_gather, Group::all_to_all] => [fn(&Group, &mut [i64], &[i64]) -> Result<()>; 2];
    Group::reduce_scatter => fn(&Group, &mut [i32], &[i32], ReduceOp) -> Result<()>;
    Group::send => fn(&Group, &[half::bf16], Rank) -> Result<()>;
    Group::barrier => fn(&Group) -> Result<()>;

    Work::is_on_host => fn(&Work) -> bool;
    Work::sequence_number => fn(&Work) -> u64;
    Work::timeout => fn(&Work) -> Duration;
    Work::poll => fn(&Work) -> Option<&Outcome>;
    Work::wait => fn(&Work, Option<Duration>) -> Result<Done>;
    Work::order_before => fn(&Work, Stream) -> Result<()>;
    Work::own_stream => fn(&Work) -> Result<Option<Stream>>;
    |work| Some(work.streams()?.collect()) => fn(&Work) -> Option<Vec<Stream>>;
    Work::duration => fn(&Work) -> Option<Duration>;
    Work::on_finish => fn(&Work, fn());

    Op::new => fn(Kind, DType) -> Op;
    Op::barrier => fn() -> Op;
    Op::validate => fn(&mut Op, Rank, usize) -> Result<()>;
    Op::clobbers_input => fn(&Op, Rank, usize) -> bool;
    Options::check => fn(&Options) -> Result<Algorithm>;
    Algorithm::objection => fn(Algorithm, &Op, usize, bool) -> Option<&'static str>;
    Algorithm::refusal => fn(Algorithm, &Op, String) -> Error;
    Algorithm::Ring.name() => &str;
    [Algorithm::Ring.is_quantized(), Algorithm::Ring.uses_peer_memory()] => [bool; 2];
    Algorithm::Ring.is_deterministic() => bool;
    (Kind::Send.name(), Kind::Send.reduces()) => (&str, bool);
    [Kind::Send.is_rooted(), Kind::Send.is_point_to_point()] => [bool; 2];
    (DType::F32.name(), DType::F32.size(), DType::F32.real_part()) => (&str, usize, Option<DType>);
    [DType::F32.is_integer(), DType::F32.is_float(), DType::F32.supports(ReduceOp::Sum)] => [bool; 3];
    Buffer::bytes => fn(Buffer, DType) -> usize;
    Buffer::slice => fn(Buffer, usize, usize, DType) -> Buffer;
    Buffer::overlaps => fn(Buffer, Buffer, DType) -> bool;
    Parts::buffers => fn(&Parts) -> &[Buffer];
    Parts::whole => fn(&Parts) -> Buffer;
    Parts::part => fn(&Parts, Rank, usize, DType) -> Buffer;
    Parts::count => fn(&Parts) -> usize;
    Error::new => fn(ErrorKind, String) -> Error;
    [Error::invalid, Error::unsupported] => [fn(String) -> Error; 2];
    Error::system => fn(String, String) -> Error;
    Error::interrupted => fn() -> Error;
    <u16 as Element>::DTYPE => DType;
    [Stream::DEFAULT, Stream(1)] => [Stream; 2];
    NcclConfig::set => fn(&mut NcclConfig, &str, &str) -> Result<()>;
    Region::addr => fn(&Region) -> usize;
    TcpStore::connect => fn(&str, u16, &str, Duration) -> Result<TcpStore>;
    TcpStore::serve => fn(TcpListener) -> Result<()>;

    allocate => fn(i32, usize) -> Result<usize>;
    free => unsafe fn(i32, usize) -> Result<()>;
    compile_kernels => fn(i32, usize) -> Result<usize>;
    nccl_version => fn() -> Result<(i32, i32, i32)>;
    tuning_file => fn() -> Option<PathBuf>;
    hint_master => fn(&str);
    || log_level().map(drop) => fn() -> Result<()>;
    dump_trace => fn(Option<&Path>) -> Result<PathBuf>;
    || operation_counts().collect() => fn() -> Vec<(Kind, u64)>;
    prepare_exit => fn();
    set_interrupt => fn(fn() -> bool);

    raw::unique_id => fn() -> Result<Id>;
    raw::RawComm::create => fn(Id, (Rank, usize), i32, Duration, Stop) -> Result<raw::RawComm>;
    raw::RawComm::address => fn(&raw::RawComm) -> usize;
    raw::RawComm::destroy => fn(raw::RawComm, Duration, Stop) -> Result<()>;
    raw::Port { member: 0, addr: 0, stream: Stream::DEFAULT } => raw::Port;
    raw::Clique::create => fn(&[i32], Duration, Stop) -> Result<raw::Clique>;
    raw::Clique::transfer => unsafe fn(&mut raw::Clique, raw::Port, raw::Port, usize) -> Result<()>;
    raw::Clique::broadcast => unsafe fn(&mut raw::Clique, &[raw::Port], usize, Rank) -> Result<()>;
    raw::Clique::sum => unsafe fn(&mut raw::Clique, &[raw::Port], usize, DType) -> Result<bool>;
    raw::Clique::destroy => fn(raw::Clique, Duration, Stop) -> Result<()>;

    nvshmem::Library::load => fn() -> Result<nvshmem::Library>;
    nvshmem::Library::version => fn(&nvshmem::Library) -> (i32, i32, i32);
    nvshmem::Library::unique_id => fn(&nvshmem::Library) -> Result<Id>;
    nvshmem::Library::init => fn(&nvshmem::Library, Id, Rank, usize, i32) -> Result<Heap>;
    Heap::allocate => fn(&mut Heap, usize) -> Result<Option<usize>>;
    Heap::free => unsafe fn(&mut Heap, usize) -> Result<()>;
    Heap::finalize => unsafe fn(Heap) -> Result<()>;
    Heap::all_to_all => fn(&mut Heap, Range<usize>, Range<usize>, Stream) -> Result<()>;
    [Heap::put, Heap::get] => [unsafe fn(&mut Heap, Range<usize>, Range<usize>, i64, Stream) -> Result<()>; 2];
    Heap::signal => fn(&mut Heap, usize, u64, bool, i64, Stream) -> Result<()>;
    Heap::wait_signal => fn(&mut Heap, usize, u64, Stream) -> Result<()>;
    Heap::barrier => fn(&mut Heap, Stream) -> Result<()>;
}

/// A store with only the methods that there were.
struct Empty;

impl Store for Empty {
    fn set(&self, _: &str, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn get(&self, _: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn remove(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

/// Lists the variants, which a program may match on with no other arm.
macro_rules! variants {
    ($type:ident: $($variant:ident)*) => {{
        let _ = |value: $type| match value { $($type::$variant => ()),* };
        [$($type::$variant),*]
    }};
}

#[test]
fn enumerations_keep_their_variants_in_order_and_their_names() {
    let algorithms =
        variants!(Algorithm: Auto Nccl Ring GatherSum BroadcastSum TwoShot Fp8 Int8 Int4);
    let words = "auto nccl ring gather_sum broadcast_sum two_shot fp8 int8 int4";
    assert_eq!(algorithms, Algorithm::ALL);
    assert_eq!(algorithms.map(|it| it.to_string()).join(" "), words);
    assert_eq!(algorithms.map(|it| it.name().parse()), algorithms.map(Ok));

    let kinds = variants!(Kind: AllReduce Reduce Broadcast AllGather Gather Scatter ReduceScatter
        AllToAll Barrier Send Recv);
    let words = "all_reduce reduce broadcast all_gather gather scatter reduce_scatter all_to_all \
        barrier send recv";
    assert_eq!((&kinds[..], kinds.map(Kind::name).join(" ")), (Kind::ALL, words.into()));
    let dtypes = variants!(DType: Bool U8 I8 U16 I16 U32 I32 U64 I64 F8E4M3 F8E5M2 F8E4M3Fnuz
        F8E5M2Fnuz F16 BF16 F32 F64 C32 C64 C128 Bits8 Bits16 Bits32);
    assert_eq!((&dtypes[..], DType::BF16.name()), (DType::ALL, "bfloat16"));
    let reductions = variants!(ReduceOp: Sum Avg Product Min Max BitAnd BitOr BitXor PreMulSum);
    assert_eq!(reductions, ReduceOp::ALL);
    variants!(ErrorKind: InvalidArgument Unsupported Mismatch Timeout PeerLost Aborted Interrupted
        Store System);
}

#[test]
fn a_program_that_spells_out_every_field_runs() {
    let options = Options {
        algorithm: Some(Algorithm::TwoShot),
        deterministic: false,
        high_priority_stream: false,
        shared_memory_bytes: None,
        nccl: NcclConfig::default(),
    };
    assert_eq!(options.check(), Ok(Algorithm::TwoShot));
    let membership = Membership { name: "alone".into(), rank: 0, global_ranks: vec![0] };
    let group = Group::join(Arc::new(Empty), membership, Duration::from_secs(60), options).unwrap();

    let (input, mut output, mut spare) = ([127.0_f32, 0.4], [0.0_f32; 2], [0_u128; 64]);
    let op = Op {
        kind: Kind::AllReduce,
        dtype: DType::F32,
        reduce: ReduceOp::Sum,
        factor: Factor::Host(1.0),
        algorithm: Algorithm::Int8,
        keeps_loss: false,
        placement: 0,
        peer: None,
        tag: 0,
        input: Parts::Whole(Buffer { addr: input.as_ptr() as usize, count: 2 }),
        output: Parts::Whole(Buffer { addr: output.as_mut_ptr() as usize, count: 2 }),
    };
    let spare = spare.as_mut_ptr() as usize;
    let (place, scratch) = (Place::Host, &|_| Ok(spare));
    let call = Call { place, is_async: true, wants_work: true, timeout: None, scratch };
    // SAFETY: the buffers outlive the wait.
    let submit = |op| unsafe { group.submit(&mut [op], &call) };
    assert_eq!(submit(op.clone()).unwrap().unwrap().wait(None), Ok(Done { source: None }));
    assert_eq!(output, [127.0, 0.0]);

    let Error { kind, message } = submit(Op { algorithm: Algorithm::Ring, ..op }).err().unwrap();
    assert_eq!((kind, message.contains("it is for CUDA tensors")), (ErrorKind::Unsupported, true));
    let _ =
        (Place::Gpu { device: 0, stream: Stream(0) }, Factor::Device(0), Parts::PerRank(vec![]));
}
