//! Runs program.py in `python3`, in every `python3.N` on the path, and in those that
//! `RSCCL_TEST_PYTHONS` lists.

use std::env;
use std::process::Command;

fn check(what: &str) {
    let library = env::current_exe().unwrap().with_file_name("../examples/libstack_probe.so");
    let runs = |python: &String| {
        Command::new(python).arg("-V").output().is_ok_and(|it| it.status.success())
    };
    let found = (10..30).map(|minor| format!("python3.{minor}")).filter(runs);
    let listed = env::var("RSCCL_TEST_PYTHONS").unwrap_or_default();
    for python in listed.split_whitespace().chain(["python3"]).map(String::from).chain(found) {
        let program = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/program.py");
        let output = Command::new(&python).arg(program).arg(&library).arg(what).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{python}: {}\n{errors}", output.status);
    }
}

#[test]
fn stacks_are_those_that_python_gives() {
    check("compare");
}

#[test]
fn threads_and_code_that_are_freed_meanwhile_crash_nothing() {
    check("race");
}
