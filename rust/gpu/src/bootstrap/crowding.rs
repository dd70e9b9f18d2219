//! Ranks can share a GPU, so a script that forgets `set_device` runs, at a fraction of its speed.

use super::exchange::Member;
use std::sync::Once;

/// `gpus` has the UUID of each rank's GPU. Only this process's first group is judged: a later one
/// may well pick, from ranks that fill every GPU, those that share the first.
pub fn warn_once(member: Member, gpus: &[u128]) {
    static JUDGED: Once = Once::new();
    if member.size > 1 {
        JUDGED.call_once(|| {
            let Member { device, rank, .. } = member;
            if let Some(warning) = warning(rank, device.ordinal, gpus, device.cuda.gpus_in_sight())
            {
                tracing::warn!("{warning}");
            }
        });
    }
}

fn warning(rank: usize, ordinal: i32, gpus: &[u128], in_sight: usize) -> Option<String> {
    let is_crowded = ordinal == 0 && in_sight > 1 && gpus.iter().all(|gpu| *gpu == gpus[0]);
    (rank == 0 && is_crowded).then(|| {
        format!(
            "all {} ranks share GPU 0, although this host has {in_sight} GPUs. Call \
             torch.cuda.set_device(LOCAL_RANK) on each rank before it makes CUDA tensors. If the \
             sharing is meant, CUDA_VISIBLE_DEVICES=0 ends this warning",
            gpus.len()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::warning;

    #[test]
    fn one_rank_names_the_cause_when_all_crowd_the_first_of_many_gpus() {
        let warnings: Vec<_> = (0..4).filter_map(|rank| warning(rank, 0, &[7; 4], 8)).collect();
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].starts_with("all 4 ranks share GPU 0, although this host has 8 GPUs"));
        assert!(warnings[0].contains("set_device"));
    }

    #[test]
    fn sharing_that_was_chosen_or_cannot_be_helped_is_quiet() {
        assert_eq!(warning(0, 0, &[7; 4], 1), None);
        assert_eq!(warning(0, 3, &[7; 4], 8), None);
        assert_eq!(warning(0, 0, &[7, 8, 7, 8], 2), None);
    }
}
