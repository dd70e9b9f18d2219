//! Which of this host's addresses the other ranks should dial.

use crate::interface_filter::admits;
use crate::machine_id;
use crate::settings::setting;
use parking_lot::Mutex;
use rsccl_core::{Error, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    pub ip: IpAddr,
    pub interface: String,
    /// Why this one, as a phrase.
    pub reason: String,
    /// Whether to listen on every interface, because nothing says by which one peers will come.
    pub(crate) everywhere: bool,
    /// Where this host reaches the master.
    pub(crate) master: Option<IpAddr>,
}

/// What the choice depends on.
#[derive(Clone, PartialEq)]
struct Wishes {
    interfaces: Option<(&'static str, String)>,
    /// `NCCL_SOCKET_IFNAME`.
    filter: Option<String>,
    master: Option<String>,
    machine: String,
}

/// A host that ranks have reached already, and the local address that routes to it.
struct Master {
    name: String,
    ip: IpAddr,
    source: IpAddr,
}

/// The inner `None` says that there is no master.
static HINT: Mutex<Option<Option<String>>> = Mutex::new(None);

/// Names the host of the rendezvous store. It takes precedence over `MASTER_ADDR`, which is absent
/// or stale when a job starts from a `tcp://` address.
pub fn hint_master(host: &str) {
    *HINT.lock() = Some(host.to_owned()).filter(|host| !host.is_empty()).map(Some);
}

/// Makes the choice without any master, whatever `MASTER_ADDR` says.
pub fn ignore_master() {
    *HINT.lock() = Some(None);
}

/// The address of `RSCCL_SOCKET_IFNAME`, else of `GLOO_SOCKET_IFNAME`, else the one that routes to
/// the master, else that of the default route. `NCCL_SOCKET_IFNAME` narrows the last two choices.
/// This host's own name is never looked up.
pub fn local_address() -> Result<LocalAddress> {
    // Programs make hundreds of groups, and resolving a name can be slow.
    static LAST: Mutex<Option<(Wishes, LocalAddress)>> = Mutex::new(None);
    let wishes = Wishes {
        interfaces: setting(&["RSCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"]),
        filter: setting(&["NCCL_SOCKET_IFNAME"]).map(|(_, filter)| filter),
        master: HINT
            .lock()
            .clone()
            .unwrap_or_else(|| setting(&["MASTER_ADDR"]).map(|(_, host)| host)),
        machine: machine_id(),
    };
    if let Some((_, address)) = LAST.lock().as_ref().filter(|(known, _)| *known == wishes) {
        return Ok(address.clone());
    }
    let master = wishes.master.as_deref().and_then(find_master);
    let address = choose(&wishes, master.as_ref(), &interfaces()?, default_route().as_deref())?;
    *LAST.lock() = Some((wishes, address.clone()));
    Ok(address)
}

/// The addresses of the interfaces that `RSCCL_SOCKET_IFNAME` names besides the one of `first`, in
/// its family.
pub(crate) fn further_addresses(first: &LocalAddress) -> Result<Vec<IpAddr>> {
    let Some((_, names)) = setting(&["RSCCL_SOCKET_IFNAME"]) else { return Ok(Vec::new()) };
    Ok(named_besides(&names, first, &interfaces()?))
}

/// An interface that NCCL's sockets might use and rsccl's would not, unless those are told which.
pub fn interface_only_for_nccl() -> Result<Option<String>> {
    if setting(&["RSCCL_SOCKET_IFNAME"]).is_some() {
        return Ok(None);
    }
    let filter = setting(&["NCCL_SOCKET_IFNAME"]).map(|(_, filter)| filter);
    Ok(only_for_nccl(filter.as_deref(), &local_address()?, &interfaces()?))
}

fn only_for_nccl(
    filter: Option<&str>,
    ours: &LocalAddress,
    all: &[(String, IpAddr)],
) -> Option<String> {
    let is_nccls = |(name, ip): &&(String, IpAddr)| match filter {
        Some(filter) => admits(filter, name),
        None => !ip.is_loopback() && !is_bridge(name),
    };
    let mut nccls = all.iter().filter(is_nccls).map(|(name, _)| name).peekable();
    // Peers reach the master by whichever interface they know it by.
    let is_on_master = ours.everywhere && ours.ip.is_loopback();
    let ours = if is_on_master { *nccls.peek()? } else { &ours.interface };
    nccls.find(|name| *name != ours).cloned()
}

fn named_besides(
    names: &str,
    first: &LocalAddress,
    interfaces: &[(String, IpAddr)],
) -> Vec<IpAddr> {
    let suits = |ip: &IpAddr| ip.is_ipv6() == first.ip.is_ipv6();
    let of = |name| interfaces.iter().find(|(it, ip)| it == name && suits(ip)).map(|it| it.1);
    names.split(',').map(str::trim).filter(|name| *name != first.interface).filter_map(of).collect()
}

fn choose(
    wishes: &Wishes,
    master: Option<&Master>,
    interfaces: &[(String, IpAddr)],
    default_route: Option<&str>,
) -> Result<LocalAddress> {
    let address = |(interface, ip): &(String, IpAddr), everywhere, reason| LocalAddress {
        ip: *ip,
        interface: interface.clone(),
        reason,
        everywhere,
        master: master.map(|master| master.ip),
    };
    let wants_v6 = master.is_some_and(|master| master.ip.is_ipv6());
    let best_of = |name: &str| {
        let named = interfaces.iter().filter(|(interface, _)| interface == name);
        named.min_by_key(|(_, ip)| ip.is_ipv6() != wants_v6)
    };

    if let Some((variable, names)) = &wishes.interfaces {
        let Some(named) = names.split(',').find_map(|name| best_of(name.trim())) else {
            let valid: Vec<_> =
                interfaces.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
            return Err(Error::invalid(format_args!(
                "{variable}={names} names no interface that is up and has an address; this host \
                 has {}",
                valid.join(", ")
            )));
        };
        return Ok(address(named, false, format!("{variable} names it")));
    }

    if let Some(filter) = &wishes.filter {
        let admitted = Vec::from_iter(interfaces.iter().filter(|(name, _)| admits(filter, name)));
        let route = admitted.iter().find(|(_, ip)| master.is_some_and(|it| it.source == *ip));
        let best = admitted.iter().min_by_key(|(name, ip)| {
            let is_default = Some(name.as_str()) == default_route;
            (ip.is_loopback(), is_bridge(name), ip.is_ipv6() != wants_v6, !is_default)
        });
        match best {
            // A job that never uses NCCL may have inherited a value meant for other hosts.
            None => tracing::warn!("ignoring NCCL_SOCKET_IFNAME={filter}: no interface matches it"),
            Some(best) if route.is_none() || best.1.is_loopback() => {
                return Ok(address(best, false, "NCCL_SOCKET_IFNAME admits it".into()));
            }
            Some(_) => {}
        }
    }

    if let Some(Master { name, source, .. }) = master {
        let owner = interfaces.iter().find(|(_, ip)| ip == source);
        let route = (owner.map_or("?", |(name, _)| name).to_owned(), *source);
        // Other hosts may know the master by an address that its own name does not resolve to here.
        return Ok(match source.is_loopback() {
            true => address(&route, true, format!("the master, {name}, is this host")),
            false => address(&route, false, format!("it routes to the master, {name}")),
        });
    }

    let lack = match &wishes.master {
        Some(name) => format!("the master, {name}, does not resolve or has no route"),
        None => "no master is known".into(),
    };
    if let Some(routed) = default_route.and_then(best_of) {
        return Ok(address(routed, true, format!("it has the default route, and {lack}")));
    }
    let first = interfaces
        .iter()
        .min_by_key(|(name, ip)| (ip.is_loopback(), is_bridge(name), ip.is_ipv6()))
        .ok_or_else(|| Error::system("choosing an address", "no network interface is up"))?;
    Ok(address(first, true, format!("it is the first interface that is up, and {lack}")))
}

fn is_bridge(interface: &str) -> bool {
    ["docker", "virbr", "br-"].iter().any(|prefix| interface.starts_with(prefix))
}

fn find_master(name: &str) -> Option<Master> {
    // Connecting a datagram socket consults the routing table and sends nothing.
    const ANY_PORT: u16 = 9;
    let bare = name.trim_start_matches('[').trim_end_matches(']');
    let mut candidates: Vec<_> = (bare, ANY_PORT).to_socket_addrs().ok()?.collect();
    // Hosts must agree on a family, whatever order their resolvers prefer.
    candidates.sort_by_key(|candidate| candidate.is_ipv6());
    candidates.into_iter().filter(|candidate| !is_link_local(candidate.ip())).find_map(|target| {
        let any: IpAddr = match target.is_ipv6() {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        let probe = UdpSocket::bind((any, 0)).ok()?;
        probe.connect(target).ok()?;
        Some(Master { name: name.into(), ip: target.ip(), source: probe.local_addr().ok()?.ip() })
    })
}

fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().map_err(|e| Error::system("listing interfaces", e))?;
    let usable =
        all.iter().filter(|it| (it.is_oper_up() || it.is_loopback()) && !is_link_local(it.ip()));
    Ok(usable.map(|it| (it.name.clone(), it.ip())).collect())
}

/// Such an address means nothing on another host without a scope, which only that host knows.
fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn default_route() -> Option<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/route").ok()?;
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [interface, "00000000", ..] => Some(interface.to_owned()),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(
        names: Option<&str>,
        route: Option<&str>,
        default: Option<&str>,
    ) -> Result<LocalAddress> {
        pick_filtered(names, None, route, default)
    }

    fn pick_filtered(
        names: Option<&str>,
        filter: Option<&str>,
        route: Option<&str>,
        default: Option<&str>,
    ) -> Result<LocalAddress> {
        let interfaces = [
            ("lo", "127.0.0.1"),
            ("docker0", "198.51.100.1"),
            ("eth0", "2001:db8::2"),
            ("eth0", "192.0.2.2"),
            ("ib0", "203.0.113.2"),
        ]
        .map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        let master = route.map(|ip| ip.parse().unwrap());
        let master = master.map(|ip| Master { name: "head".into(), ip, source: ip });
        let wishes = Wishes {
            interfaces: names.map(|names| ("RSCCL_SOCKET_IFNAME", names.into())),
            filter: filter.map(Into::into),
            master: Some("head".into()),
            machine: String::new(),
        };
        choose(&wishes, master.as_ref(), &interfaces, default)
    }

    fn ip(choice: Result<LocalAddress>) -> String {
        choice.unwrap().ip.to_string()
    }

    #[test]
    fn a_named_interface_wins_in_the_family_of_the_master() {
        assert_eq!(ip(pick(Some("gone,eth0"), Some("203.0.113.2"), None)), "192.0.2.2");
        assert_eq!(ip(pick(Some("eth0"), Some("2001:db8::2"), None)), "2001:db8::2");
    }

    #[test]
    fn further_named_interfaces_count_if_they_have_an_address_of_that_family() {
        let names = "gone, eth0,ib0,ib1";
        let first = pick(Some(names), None, None).unwrap();
        let all = [("eth0", "192.0.2.2"), ("ib0", "203.0.113.2"), ("ib1", "2001:db8::3")];
        let all = all.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        assert_eq!(named_besides(names, &first, &all), [all[1].1]);
    }

    #[test]
    fn an_interface_that_only_nccl_would_use_is_found() {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "198.51.100.1"),
            ("eth0", "192.0.2.2"),
            ("ib0", "203.0.113.2"),
        ];
        let all = all.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        for route in ["192.0.2.2", "127.0.0.1"] {
            let ours = pick(None, Some(route), None).unwrap();
            assert_eq!(only_for_nccl(None, &ours, &all).unwrap(), "ib0");
            assert_eq!(only_for_nccl(None, &ours, &all[..3]), None);
            assert_eq!(only_for_nccl(Some("eth"), &ours, &all), None);
        }
        let for_gloo = pick(Some("eth0"), None, None).unwrap();
        assert_eq!(only_for_nccl(Some("ib"), &for_gloo, &all).unwrap(), "ib0");
    }

    #[test]
    fn nccls_filter_narrows_the_choice_unless_an_interface_is_named() {
        let (by_eth, by_ib) = (Some("192.0.2.2"), Some("203.0.113.2"));
        for (names, filter, route, chosen) in [
            (None, "ib", by_eth, "ib0"),
            (None, "^=eth0", by_eth, "ib0"),
            (None, "eth,ib", by_ib, "ib0"),
            (None, "^docker", None, "eth0"),
            (None, "gone", by_ib, "ib0"),
            (Some("eth0"), "ib", by_ib, "eth0"),
        ] {
            let choice = pick_filtered(names, Some(filter), route, None).unwrap();
            assert_eq!((choice.interface.as_str(), choice.everywhere), (chosen, false), "{filter}");
        }
        let on_master =
            |filter| pick_filtered(None, Some(filter), Some("127.0.0.1"), None).unwrap();
        assert!(on_master("^docker").everywhere && !on_master("lo").everywhere);
    }

    #[test]
    fn an_unknown_interface_is_refused_with_the_valid_ones() {
        let message = pick(Some("eth9"), None, None).unwrap_err().message;
        assert!(
            message.contains("RSCCL_SOCKET_IFNAME=eth9") && message.contains("ib0 (203.0.113.2)")
        );
    }

    #[test]
    fn the_route_to_the_master_beats_the_default_route() {
        let choice = pick(None, Some("203.0.113.2"), Some("eth0")).unwrap();
        assert_eq!((choice.interface.as_str(), choice.everywhere), ("ib0", false));
    }

    #[test]
    fn a_master_that_finds_itself_on_loopback_listens_everywhere() {
        assert!(pick(None, Some("127.0.0.1"), Some("eth0")).unwrap().everywhere);
    }

    #[test]
    fn without_a_master_loopback_and_container_bridges_come_last() {
        assert_eq!(ip(pick(None, None, Some("ib0"))), "203.0.113.2");
        assert_eq!(ip(pick(None, None, None)), "192.0.2.2");
        assert!(pick(None, None, None).unwrap().reason.contains("head, does not resolve"));
    }
}
