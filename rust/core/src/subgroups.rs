//! Names for subgroups, on which their members agree without a message.

use crate::Rank;
use std::collections::HashMap;

/// Names the subgroups of one parent. Only a subgroup's members ask for its name, so a name depends
/// on nothing but those members, their order, and how many subgroups they have made before.
#[derive(Debug, Default)]
pub struct SubgroupNames {
    made: HashMap<Vec<Rank>, u64>,
}

impl SubgroupNames {
    /// The name of a new subgroup of `members`. It is short whatever their number, since it starts
    /// the subgroup's keys in the store.
    pub fn next(&mut self, members: &[Rank]) -> String {
        let made = self.made.entry(members.to_vec()).or_default();
        *made += 1;
        let digest = blake3::hash(format!("{members:?} {made}").as_bytes());
        format!("subgroup {}", &digest.to_hex()[..12])
    }
}

#[cfg(test)]
mod tests {
    use super::SubgroupNames;
    use std::collections::HashSet;

    #[test]
    fn members_agree_whatever_else_they_have_made() {
        let (mut busy, mut idle) = (SubgroupNames::default(), SubgroupNames::default());
        busy.next(&[0, 2]);
        assert_eq!(busy.next(&[0, 1]), idle.next(&[0, 1]));
    }

    #[test]
    fn no_name_comes_twice() {
        let mut names = SubgroupNames::default();
        let lists: [&[_]; 6] = [&[0, 1], &[0, 1], &[1, 0], &[1, 12], &[11, 2], &[0]];
        assert_eq!(HashSet::from(lists.map(|members| names.next(members))).len(), lists.len());
    }
}
