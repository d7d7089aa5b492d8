//! The binary, run as a user runs it.

mod audit;
mod bench;
mod check;
mod engines;
#[cfg(feature = "mpi")]
mod mpi;
mod outputs;
mod parity;
mod scripts;
mod train;
mod videos;

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

const BINARY: &str = env!("CARGO_BIN_EXE_gradzoo");

fn gradzoo(arguments: &[&str]) -> Run {
    run(Command::new(BINARY).args(arguments))
}

fn run(command: &mut Command) -> Run {
    let output = command.current_dir(fixtures()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures")
}

/// A scratch copy of the cases `sd15`, `sd15-lora` and `hallo`.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        for case in ["sd15", "sd15-lora", "hallo"] {
            copy(&fixtures().join(case), &scratch.0.path().join(case));
        }
        scratch
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = std::fs::read(self.path(name)).unwrap();
        change(&mut bytes);
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// Replaces the first `old` in a file.
    fn replace(&self, name: &str, old: &str, new: &str) {
        self.edit(name, |bytes| {
            let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
            bytes.splice(at..at + old.len(), new.bytes());
        });
    }
}

fn copy(from: &Path, to: &Path) {
    std::fs::create_dir(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            copy(&entry.path(), &to.join(entry.file_name()))
        } else {
            std::fs::write(to.join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap()
        }
    }
}

/// Exit status 2, nothing on stdout, and one line on stderr that has all of `words`.
#[track_caller]
fn assert_refused(run: &Run, words: &[&str]) {
    assert_eq!((run.code, run.stdout.as_str(), run.stderr.lines().count()), (2, "", 1), "{}", run.stderr);
    assert!(
        run.stderr.starts_with("error: ") && words.iter().all(|word| run.stderr.contains(word)),
        "{}",
        run.stderr
    );
}
