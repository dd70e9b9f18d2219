//! The syntax of `NCCL_SOCKET_IFNAME`.

/// Whether `filter` lets `interface` through. It lists prefixes, or whole names after a leading `=`.
/// A `^` ahead of either turns it into a list of those to leave out.
pub fn admits(filter: &str, interface: &str) -> bool {
    let (excludes, list) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    // What follows a colon is a port, which only InfiniBand devices have.
    let names = list.split(',').filter_map(|entry| entry.trim().split(':').next());
    let mut names = names.filter(|name| !name.is_empty()).peekable();
    let matches = |name| if is_exact { interface == name } else { interface.starts_with(name) };
    (names.peek().is_none() || names.any(matches)) != excludes
}

#[cfg(test)]
mod tests {
    use super::admits;

    #[test]
    fn each_form_chooses_as_in_nccl() {
        for (filter, chosen) in [
            ("eth", "eth1 eth10"),
            ("eth1", "eth1 eth10"),
            ("=eth1", "eth1"),
            ("=eth", ""),
            ("ib,lo", "lo ib0"),
            ("=ib0,eth1", "eth1 ib0"),
            ("^lo,eth1", "ib0"),
            ("^=lo,eth1", "eth10 ib0"),
            ("ib0:1,", "ib0"),
            ("=", "lo eth1 eth10 ib0"),
        ] {
            let admitted =
                ["lo", "eth1", "eth10", "ib0"].into_iter().filter(|it| admits(filter, it));
            assert_eq!(Vec::from_iter(admitted).join(" "), chosen, "{filter}");
        }
    }
}
