//! The file of tuning tables, as `rsccl tune` writes it.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rsccl_core::{DType, Kind, Op, TuningDocument};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fs, os::unix::fs::PermissionsExt};

#[pyfunction]
fn tuning_file() -> Option<PathBuf> {
    rsccl_engine::tuning_file()
}

/// The algorithms that a table may name for an operation on float32, over one of the two links.
#[pyfunction]
fn tunable_algorithms(operation: &str, on_host: bool) -> Vec<&'static str> {
    let kind = Kind::ALL.iter().find(|kind| kind.name() == operation).unwrap_or(&Kind::Send);
    rsccl_engine::tunable_algorithms(&Op::new(*kind, DType::F32), on_host)
}

fn read(path: &Path) -> PyResult<TuningDocument> {
    let document = match fs::read_to_string(path) {
        Ok(text) => TuningDocument::parse(&text).map_err(|error| error.message),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(TuningDocument::default()),
        Err(error) => Err(error.to_string()),
    };
    document.map_err(|reason| {
        PyValueError::new_err(format!("cannot add to {} ({reason}); move it away", path.display()))
    })
}

/// Raises unless a table could be added to the file without loss.
#[pyfunction]
fn check_tuning_file(path: PathBuf) -> PyResult<()> {
    read(&path).map(drop)
}

/// Puts `table`, which is JSON, in place of the one for the same hardware.
#[pyfunction]
fn save_tuning_table(path: PathBuf, table: &str) -> PyResult<()> {
    let mut document = read(&path)?;
    document.replace(table).map_err(|error| PyValueError::new_err(error.message))?;
    // Jobs may be reading the file, and other users' too: the umask decides, as for any new file.
    let mut draft = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(path.with_file_name("."))?;
    draft.write_all(document.to_json().as_bytes())?;
    draft.as_file().sync_all()?;
    Ok(draft.into_temp_path().persist(path).map_err(io::Error::from)?)
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tuning_file, module)?)?;
    module.add_function(wrap_pyfunction!(tunable_algorithms, module)?)?;
    module.add_function(wrap_pyfunction!(check_tuning_file, module)?)?;
    module.add_function(wrap_pyfunction!(save_tuning_table, module)?)
}
