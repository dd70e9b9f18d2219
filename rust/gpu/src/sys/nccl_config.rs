//! What a group may set in NCCL's `ncclConfig_t`.

use rsccl_core::{Error, Result};
use rsccl_nccl_sys as sys;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};

/// The fields of `ncclConfig_t` that a group may set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NcclConfig {
    /// By their fields' places in [`FIELDS`].
    values: BTreeMap<usize, Value>,
}

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Integer(c_int),
    Text(CString),
}

enum Slot {
    Integer(fn(&mut sys::Config) -> &mut c_int),
    Text(fn(&mut sys::Config) -> &mut *const c_char),
}

type Release = (i32, i32, i32);

/// Each field's name in torch, the first release of NCCL that reads it, and its place.
const FIELDS: &[(&str, Release, Slot)] = &[
    ("cga_cluster_size", (2, 17, 0), Slot::Integer(|config| &mut config.cga_cluster_size)),
    ("collnet_enable", (2, 27, 0), Slot::Integer(|config| &mut config.collnet_enable)),
    ("comm_name", (2, 27, 0), Slot::Text(|config| &mut config.comm_name)),
    ("cta_policy", (2, 27, 0), Slot::Integer(|config| &mut config.cta_policy)),
    ("host_cft_mode", (2, 31, 2), Slot::Integer(|config| &mut config.host_cft_mode)),
    ("max_ctas", (2, 17, 0), Slot::Integer(|config| &mut config.max_ctas)),
    ("max_p2p_peers", (2, 30, 0), Slot::Integer(|config| &mut config.max_p2p_peers)),
    ("min_ctas", (2, 17, 0), Slot::Integer(|config| &mut config.min_ctas)),
    ("net_name", (2, 17, 0), Slot::Text(|config| &mut config.net_name)),
    ("nvls_ctas", (2, 27, 0), Slot::Integer(|config| &mut config.nvls_ctas)),
    ("nvls_host_mode", (2, 32, 3), Slot::Integer(|config| &mut config.nvls_host_mode)),
    ("traffic_class", (2, 25, 0), Slot::Integer(|config| &mut config.traffic_class)),
];

/// The others decide which channels and algorithms a rank expects of its peers, and NCCL does not
/// compare them.
const MAY_DIFFER: [&str; 3] = ["cga_cluster_size", "comm_name", "traffic_class"];

impl NcclConfig {
    /// Sets a field by the name that it has in torch's `ProcessGroupNCCL.NCCLConfig`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let Some(field) = FIELDS.iter().position(|(known, ..)| *known == name) else {
            let known: Vec<_> = FIELDS.iter().map(|(known, ..)| *known).collect();
            return Err(Error::invalid(format_args!(
                "NCCL has no setting {name:?} that rsccl passes on; choose from {}",
                known.join(", ")
            )));
        };
        let refuse =
            |wanted| Error::invalid(format_args!("NCCL's {name} must be {wanted}, not {value:?}"));
        let value = match FIELDS[field].2 {
            Slot::Integer(_) => Value::Integer(value.parse().map_err(|_| refuse("an integer"))?),
            Slot::Text(_) => Value::Text(CString::new(value).map_err(|_| refuse("plain text"))?),
        };
        self.values.insert(field, value);
        Ok(())
    }

    /// The fields that a program has set in its own `ncclConfig_t`, less those that its header lacks
    /// or the `loaded` release would pass over.
    ///
    /// # Safety
    /// Each text in it is null or a C string.
    pub unsafe fn from_raw(mut raw: sys::Config, loaded: Release) -> Self {
        let code = raw.version as i32;
        let oldest = loaded.min((code / 10000, code / 100 % 100, code % 100));
        let known = FIELDS.iter().enumerate().filter(|(_, (_, since, _))| *since <= oldest);
        let values = known.filter_map(|(field, (.., slot))| match slot {
            Slot::Integer(slot) => {
                let number = *slot(&mut raw);
                (number != sys::Config::UNSET).then_some((field, Value::Integer(number)))
            }
            Slot::Text(slot) => {
                let text = Some(*slot(&mut raw)).filter(|text| !text.is_null())?;
                // SAFETY: the caller vouches for it.
                Some((field, Value::Text(unsafe { std::ffi::CStr::from_ptr(text) }.into())))
            }
        });
        Self { values: values.collect() }
    }

    /// Refuses a field that the `loaded` release of NCCL would pass over. Without any NCCL there is
    /// nothing to refuse: the first CUDA call says that it is missing.
    pub fn check(&self, loaded: impl Fn() -> Result<Release>) -> Result<()> {
        let text = |(major, minor, patch)| format!("{major}.{minor}.{patch}");
        for (name, since, _) in self.values.keys().map(|field| &FIELDS[*field]) {
            if let Some(loaded) = loaded().ok().filter(|loaded| loaded < since) {
                let (since, loaded) = (text(*since), text(loaded));
                return Err(Error::invalid(format_args!(
                    "NCCL's {name} needs NCCL {since}, and this process has {loaded}"
                )));
            }
        }
        Ok(())
    }

    /// Each field that must be equal on all ranks, as `name=value`, whether or not it is set.
    pub fn shared_fields(&self) -> impl Iterator<Item = String> {
        let shared = FIELDS.iter().enumerate().filter(|(_, (name, ..))| !MAY_DIFFER.contains(name));
        shared.map(|(field, (name, ..))| match self.values.get(&field) {
            None => format!("{name} unset"),
            Some(Value::Integer(number)) => format!("{name}={number}"),
            // NCCL ignores the case of a network's name.
            Some(Value::Text(text)) => format!("{name}={}", text.to_string_lossy().to_lowercase()),
        })
    }

    pub(super) fn raw(&self) -> sys::Config {
        let mut raw = sys::Config::default();
        raw.blocking = 1;
        for (field, value) in &self.values {
            match (&FIELDS[*field].2, value) {
                (Slot::Integer(slot), Value::Integer(number)) => *slot(&mut raw) = *number,
                // NCCL keeps the pointer.
                (Slot::Text(slot), Value::Text(text)) => *slot(&mut raw) = text.clone().into_raw(),
                _ => unreachable!("`set` gives each field its own type"),
            }
        }
        raw
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CStr;

    fn with(name: &str, value: &str) -> NcclConfig {
        let mut config = NcclConfig::default();
        config.set(name, value).unwrap();
        config
    }

    /// The offsets are those that a C compiler gives for the nccl.h of 2.32.3.
    #[test]
    fn each_field_lands_where_nccl_reads_it() {
        let bytes = |config: &NcclConfig| {
            let raw = config.raw();
            // SAFETY: the struct is this long, and the last four bytes are its only padding.
            unsafe { (&raw const raw).cast::<[u8; 116]>().read() }
        };
        let unset = bytes(&NcclConfig::default());
        assert_eq!(unset[..8], 120usize.to_ne_bytes());
        for (name, offset) in [
            ("cga_cluster_size", 20),
            ("min_ctas", 24),
            ("max_ctas", 28),
            ("traffic_class", 44),
            ("collnet_enable", 56),
            ("cta_policy", 60),
            ("nvls_ctas", 68),
            ("max_p2p_peers", 88),
            ("host_cft_mode", 108),
            ("nvls_host_mode", 112),
        ] {
            let mut expected = unset;
            expected[offset..][..4].copy_from_slice(&5i32.to_ne_bytes());
            assert_eq!(bytes(&with(name, "5")), expected, "{name}");
        }
        let name = with("comm_name", "tensor parallel").raw().comm_name;
        // SAFETY: the text is never freed.
        assert_eq!(unsafe { CStr::from_ptr(name) }, c"tensor parallel");
    }

    #[test]
    fn ranks_may_differ_only_where_nccl_lets_them() {
        let shared = |name, value| Vec::from_iter(with(name, value).shared_fields());
        assert_eq!(shared("comm_name", "rank 0"), shared("traffic_class", "3"));
        assert_eq!(shared("net_name", "Socket"), shared("net_name", "socket"));
        assert_ne!(shared("max_ctas", "4"), shared("max_ctas", "8"));
    }

    #[test]
    fn a_field_that_the_loaded_nccl_would_pass_over_is_refused_by_name() {
        let config = with("max_p2p_peers", "4");
        assert_eq!(
            config.check(|| Ok((2, 28, 9))).unwrap_err().message,
            "NCCL's max_p2p_peers needs NCCL 2.30.0, and this process has 2.28.9"
        );
        assert_eq!(config.check(|| Ok((2, 30, 3))), Ok(()));
        assert_eq!(NcclConfig::default().check(|| panic!("NCCL was loaded for nothing")), Ok(()));
    }
}
