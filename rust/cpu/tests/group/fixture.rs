use rsccl_core::{
    Buffer, Completion, DType, Error, Kind, Op, Outcome, Parts, Rank, Roster, Supervisor, Symptom,
};
use rsccl_cpu::{Config, Endpoint, Transport};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Each rank's host: one domain, two and three lone ranks, and uneven domains.
pub const LAYOUTS: &[&[u32]] =
    &[&[0], &[0, 0], &[0, 0, 0], &[0, 1], &[0, 1, 2], &[0, 0, 1, 1], &[0, 1, 0, 2, 0]];
/// Over shared memory and over TCP.
pub const PAIRS: &[&[u32]] = &[&[0, 0], &[0, 1]];

/// Stands in for the control plane: it aborts every rank with the first failure.
#[derive(Default)]
pub struct FakeSupervisor {
    transports: OnceLock<Vec<Weak<Transport>>>,
    verdict: OnceLock<Error>,
    pub symptoms: Mutex<Vec<Symptom>>,
}

impl Supervisor for FakeSupervisor {
    fn diagnose(&self, symptom: Symptom) -> Error {
        self.symptoms.lock().unwrap().push(symptom.clone());
        let verdict = self.verdict.get_or_init(|| symptom.into_error());
        let transports = self.transports.get().into_iter().flatten().filter_map(Weak::upgrade);
        transports.for_each(|transport| transport.abort(verdict.clone()));
        verdict.clone()
    }
}

pub struct Group {
    pub members: Vec<Member>,
    pub supervisor: Arc<FakeSupervisor>,
}

pub struct Member {
    pub rank: Rank,
    pub size: usize,
    pub transport: Arc<Transport>,
}

pub fn roster(hosts: &[u32], endpoints: &[Endpoint]) -> Roster {
    Roster {
        id: u128::from_le_bytes(rsccl_net::random()),
        secret: rsccl_net::random(),
        rank: 0,
        hosts: hosts.to_vec(),
        peer_info: endpoints.iter().map(Endpoint::peer_info).collect(),
    }
}

pub fn endpoint(shared_memory_bytes: Option<usize>) -> Endpoint {
    rsccl_net::hint_master("127.0.0.1");
    Endpoint::bind(&Config { shared_memory_bytes, ..Config::default() }).unwrap()
}

impl Group {
    pub fn on(hosts: &[u32]) -> Self {
        Self::of(hosts, hosts.iter().map(|_| endpoint(None)).collect())
    }

    pub fn of(hosts: &[u32], endpoints: Vec<Endpoint>) -> Self {
        let (roster, supervisor) = (roster(hosts, &endpoints), Arc::new(FakeSupervisor::default()));
        let join = |(rank, endpoint): (Rank, Endpoint)| {
            let (roster, supervisor) = (Roster { rank, ..roster.clone() }, supervisor.clone());
            thread::spawn(move || {
                let transport = endpoint.connect(&roster, supervisor, TIMEOUT, &|| false).unwrap();
                Member { rank, size: roster.size(), transport: Arc::new(transport) }
            })
        };
        let joining: Vec<_> = endpoints.into_iter().enumerate().map(join).collect();
        let members: Vec<_> = joining.into_iter().map(|rank| rank.join().unwrap()).collect();
        let transports = members.iter().map(|member| Arc::downgrade(&member.transport));
        supervisor.transports.get_or_init(|| transports.collect());
        Self { members, supervisor }
    }

    pub fn each<R: Send>(&self, body: impl Fn(&Member) -> R + Sync) -> Vec<R> {
        thread::scope(|scope| {
            let ranks: Vec<_> = self.members.iter().map(|me| scope.spawn(|| body(me))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }
}

/// The tests keep every buffer alive until its operation has an outcome.
impl Member {
    pub fn run(&self, op: Op) -> Outcome {
        self.run_within(TIMEOUT, op)
    }

    pub fn run_within(&self, timeout: Duration, mut op: Op) -> Outcome {
        op.validate(self.rank, self.size)?;
        // SAFETY: see above.
        unsafe { self.transport.run(&[op], timeout, None) }
    }

    pub fn submit(&self, ops: impl IntoIterator<Item = Op>) -> Arc<Completion> {
        // SAFETY: see above.
        unsafe { self.transport.submit(ops.into_iter().collect(), TIMEOUT) }.unwrap()
    }

    pub fn wait(&self, work: &Completion) -> Outcome {
        self.transport.wait(work, TIMEOUT);
        work.outcome().expect("the work is stuck").clone()
    }
}

pub fn buffer<T>(values: &[T]) -> Buffer {
    Buffer { addr: values.as_ptr() as usize, count: values.len() }
}

pub fn buffer_mut<T>(values: &mut [T]) -> Buffer {
    Buffer { addr: values.as_mut_ptr() as usize, count: values.len() }
}

pub fn in_place<T>(kind: Kind, dtype: DType, values: &mut [T]) -> Op {
    let whole = Parts::Whole(buffer_mut(values));
    Op { input: whole.clone(), output: whole, ..Op::new(kind, dtype) }
}

pub fn send(values: &[u32], to: Rank, tag: i32) -> Op {
    Op {
        input: Parts::Whole(buffer(values)),
        peer: Some(to),
        tag,
        ..Op::new(Kind::Send, DType::U32)
    }
}

pub fn recv(values: &mut [u32], from: Option<Rank>, tag: i32) -> Op {
    let output = Parts::Whole(buffer_mut(values));
    Op { output, peer: from, tag, ..Op::new(Kind::Recv, DType::U32) }
}

/// Values that differ by `seed` and by position.
pub fn pattern(seed: usize, count: usize) -> Vec<u32> {
    let start = (seed as u32).wrapping_mul(0x9e37_79b1);
    (0..count as u32).map(|index| start.wrapping_add(index.wrapping_mul(0x85eb_ca6b))).collect()
}
