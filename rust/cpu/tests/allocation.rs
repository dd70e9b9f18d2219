//! A blocking collective allocates nothing once its links exist.

#[expect(dead_code)]
#[path = "group/fixture.rs"]
mod fixture;

use fixture::*;
use rsccl_core::{DType, Kind, Op, Parts};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, place: *mut u8, layout: Layout) {
        // SAFETY: the conditions are the same.
        unsafe { System.dealloc(place, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn blocking_collectives_allocate_nothing() {
    for hosts in LAYOUTS {
        Group::on(hosts).each(|me| {
            let (input, mut output) = (vec![0u32; 120_000], vec![0u32; 120_000]);
            let mut run_all = || {
                for (&kind, count) in
                    Kind::ALL[..Kind::Send as usize].iter().zip([60, 120_000].iter().cycle())
                {
                    let len = |is_part: bool| if is_part { count / me.size } else { *count };
                    let input = &input[..len(matches!(kind, Kind::AllGather | Kind::Gather))];
                    let output =
                        &mut output[..len(matches!(kind, Kind::ReduceScatter | Kind::Scatter))];
                    let (input, peer) =
                        (Parts::Whole(buffer(input)), kind.is_rooted().then_some(0));
                    me.run(Op { input, peer, ..in_place(kind, DType::U32, output) }).unwrap();
                }
            };
            run_all();
            let before = ALLOCATIONS.get();
            run_all();
            assert_eq!(ALLOCATIONS.get(), before, "rank {} of {hosts:?}", me.rank);
        });
    }
}
