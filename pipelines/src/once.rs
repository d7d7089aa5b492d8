//! Files that every process of a run needs, and that any of them may make.

use std::fs::{self, File};
use std::path::Path;

use gradzoo_ops::files::FileError;

use crate::PipelineError;

/// In the run's output folder. The system releases it however a process ends.
const LOCK: &str = ".making.lock";

/// Lets `make` write `path` unless it is there. The processes with this `output` folder take turns.
///
/// So none replaces the file while another reads it, and all have the same bytes even if their machines round differently.
pub(crate) fn make_once(
    path: &Path,
    output: &Path,
    make: impl FnOnce() -> Result<(), PipelineError>,
) -> Result<(), PipelineError> {
    let lock = output.join(LOCK);
    let take_turn = || {
        fs::create_dir_all(output)?;
        let file = File::create(&lock)?;
        file.lock().map(|()| file)
    };
    let _turn = take_turn().map_err(|source| FileError::write(&lock, source))?;
    if path.exists() { Ok(()) } else { make() }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use super::*;

    #[test]
    fn those_who_come_while_it_is_made_wait_and_read_the_first_ones_file() {
        let folder = tempfile::tempdir().unwrap();
        let (path, start) = (folder.path().join("made"), Barrier::new(4));
        let read_by = |maker: u8| {
            start.wait();
            let make = || {
                std::thread::sleep(Duration::from_millis(50) * u32::from(maker));
                Ok(fs::write(&path, [maker]).map_err(|source| FileError::write(&path, source))?)
            };
            make_once(&path, &folder.path().join("output"), make).unwrap();
            fs::read(&path).unwrap()
        };
        let read = std::thread::scope(|scope| {
            [1, 2, 3, 4].map(|maker| scope.spawn(move || read_by(maker))).map(|own| own.join().unwrap())
        });
        assert!(read.iter().all(|bytes| *bytes == read[0]), "{read:?}");
    }
}
