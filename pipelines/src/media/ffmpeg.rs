//! Running the program `ffmpeg`. It gets arguments, and there is no shell.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use gradzoo_common::files::size_of_file;
use gradzoo_ops::files::FileError;

/// Those that hold their own data. A playlist could make `ffmpeg` read any other file or address.
const CONTAINERS: &str = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,wav,w64,aiff,caf,flac,mp3,aac";

/// A command that is being put together.
pub(super) struct Ffmpeg(Command);

/// The process. It is killed if it is dropped.
pub(super) struct Running {
    child: Child,
    complaints: File,
}

impl Ffmpeg {
    pub(super) fn new() -> Self {
        let mut command = Command::new("ffmpeg");
        command.args(["-nostdin", "-hide_banner", "-loglevel", "error"]);
        // Ctrl-C lets a fine-tune end its step, so it must not reach the process that reads for that step.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        Self(command)
    }

    pub(super) fn options(mut self, options: &[&str]) -> Self {
        self.0.args(options);
        self
    }

    pub(super) fn input(self, path: &Path) -> Result<Self, FileError> {
        size_of_file(path)?;
        Ok(self.options(&["-protocol_whitelist", "file", "-format_whitelist", CONTAINERS, "-i"]).file(path))
    }

    /// The prefix keeps a name from being taken for an option or a protocol.
    pub(super) fn file(mut self, path: &Path) -> Self {
        self.0.arg(OsString::from_iter(["file:".as_ref(), path.as_os_str()]));
        self
    }

    /// Starts it for the file at `path`, with pipes to its input and from its output.
    pub(super) fn start(mut self, path: &Path) -> Result<(Running, ChildStdin, ChildStdout), FileError> {
        let mut start = || {
            let complaints = tempfile::tempfile()?;
            let child = self
                .0
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(complaints.try_clone()?)
                .spawn()?;
            Ok::<_, io::Error>(Running { child, complaints })
        };
        let mut running = start().map_err(|error| {
            let expected = "the program `ffmpeg` for such a file (install it, as with `apt install ffmpeg`, \
                            or use a GIF, a folder of frames or a WAV)";
            let found = match error.kind() {
                ErrorKind::NotFound => "none on the PATH".to_owned(),
                _ => format!("one that does not start ({error})"),
            };
            FileError::malformed(path, expected, found)
        })?;
        let pipes = running.child.stdin.take().zip(running.child.stdout.take());
        let (input, output) = pipes.expect("both are piped");
        Ok((running, input, output))
    }
}

impl Running {
    /// Waits for its end. A failure has its first complaint.
    pub(super) fn finish(mut self) -> io::Result<()> {
        let status = self.child.wait()?;
        if status.success() {
            return Ok(());
        }
        let mut bytes = Vec::new();
        self.complaints.rewind()?;
        (&self.complaints).take(1000).read_to_end(&mut bytes)?;
        let first = String::from_utf8_lossy(&bytes).lines().next().map(str::to_owned);
        Err(io::Error::other(format!("ffmpeg: {}", first.unwrap_or_else(|| status.to_string()))))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
