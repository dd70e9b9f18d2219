//! What a group may set in NCCL's `ncclConfig_t`.

use rsccl_core::{Error, Result};
use rsccl_nccl_sys as sys;
use std::ffi::{CString, c_int};

/// The fields of `ncclConfig_t` that a group may set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NcclConfig {
    integers: Vec<(usize, i32)>,
    net_name: Option<CString>,
}

type Field = fn(&mut sys::Config) -> &mut c_int;

const INTEGER_FIELDS: &[(&str, Field)] = &[
    ("cga_cluster_size", |config| &mut config.cga_cluster_size),
    ("collnet_enable", |config| &mut config.collnet_enable),
    ("cta_policy", |config| &mut config.cta_policy),
    ("max_ctas", |config| &mut config.max_ctas),
    ("min_ctas", |config| &mut config.min_ctas),
    ("nvls_ctas", |config| &mut config.nvls_ctas),
    ("traffic_class", |config| &mut config.traffic_class),
];

impl NcclConfig {
    /// Sets a field by the name that it has in torch's `ProcessGroupNCCL.NCCLConfig`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let refuse =
            |wanted| Error::invalid(format_args!("NCCL's {name} must be {wanted}, not {value:?}"));
        if name == "net_name" {
            self.net_name = Some(CString::new(value).map_err(|_| refuse("plain text"))?);
        } else if let Some(field) = INTEGER_FIELDS.iter().position(|(known, _)| *known == name) {
            self.integers.push((field, value.parse().map_err(|_| refuse("an integer"))?));
        } else {
            let known: Vec<_> = INTEGER_FIELDS.iter().map(|(known, _)| *known).collect();
            return Err(Error::invalid(format_args!(
                "NCCL has no setting {name:?} that rsccl passes on; choose from {}, net_name",
                known.join(", ")
            )));
        }
        Ok(())
    }

    pub(super) fn raw(&self) -> sys::Config {
        let mut raw = sys::Config::default();
        raw.blocking = 1;
        for &(field, value) in &self.integers {
            *INTEGER_FIELDS[field].1(&mut raw) = value;
        }
        if let Some(name) = &self.net_name {
            // Some releases keep the pointer.
            raw.net_name = name.clone().into_raw();
        }
        raw
    }
}
