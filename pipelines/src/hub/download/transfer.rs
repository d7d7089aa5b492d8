//! Downloads the bytes of one file, going on from where an earlier try stopped.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::Path;

use ureq::Response;

use super::blob::{Blob, Checksum};
use super::client::{Ask, Client, host_of};
use super::failure::Failure;
use crate::hub::progress::Progress;

const BUFFER: usize = 256 << 10;
const PARTIAL_CONTENT: u16 = 206;

/// One file on its way.
pub(super) struct Transfer<'a> {
    client: &'a Client<'a>,
    /// Its path in the repository.
    path: &'a str,
    blob: &'a Blob,
    /// Where its bytes gather.
    partial: &'a Path,
    file: File,
    /// How many bytes `file` and `checksum` have.
    done: u64,
    checksum: Checksum<'a>,
}

impl<'a> Transfer<'a> {
    /// Takes up whatever `partial` holds already.
    pub(super) fn open(
        client: &'a Client<'a>,
        path: &'a str,
        blob: &'a Blob,
        partial: &'a Path,
    ) -> Result<Self, Failure> {
        let open = || {
            let file = File::options().read(true).append(true).create(true).open(partial)?;
            if file.metadata()?.len() > blob.size {
                File::create(partial)?;
            }
            let mut checksum = Checksum::new(blob);
            let kept = (&file).take(file.metadata()?.len());
            let done = io::copy(&mut BufReader::with_capacity(BUFFER, kept), &mut checksum)?;
            Ok(Self { client, path, blob, partial, file, done, checksum })
        };
        open().map_err(|error| Failure::cannot_write(partial, error).of_file(path))
    }

    /// On success the partial file is whole, verified and on the disk.
    pub(super) fn run(mut self, url: &str) -> Result<(), Failure> {
        let (client, path) = (self.client, self.path);
        client.retry(|| self.attempt(url).map_err(|failure| failure.of_file(path)))
    }

    fn attempt(&mut self, url: &str) -> Result<(), Failure> {
        let is_resumed = self.done > 0;
        self.report();
        if self.done < self.blob.size {
            let ask = Ask::Contents { from: self.done };
            let response = self.client.send(url, ask)?;
            self.align_with(&response)?;
            self.receive(response, ask)?;
        }
        let checksum = std::mem::replace(&mut self.checksum, Checksum::new(self.blob));
        if let Err(reason) = checksum.verify() {
            self.start_over()?;
            // The bytes that were kept may be the bad ones. A whole download that is wrong would be wrong again.
            return Err(if is_resumed { Failure::passing(reason) } else { Failure::lasting(reason) });
        }
        self.file.sync_all().map_err(|error| Failure::cannot_write(self.partial, error))
    }

    /// Makes sure that the response's first byte is the one that comes next.
    fn align_with(&mut self, response: &Response) -> Result<(), Failure> {
        if response.status() == PARTIAL_CONTENT {
            let range = response.header("content-range").unwrap_or_default();
            if !range.starts_with(&format!("bytes {}-", self.done)) {
                self.start_over()?;
                return Err(Failure::passing("the server sent another part than the one asked for"));
            }
            return Ok(());
        }
        if let Some(Ok(length)) = response.header("content-length").map(str::parse::<u64>)
            && length != self.blob.size
        {
            return Err(Failure::lasting(format!("it has {length} bytes, not {}", self.blob.size)));
        }
        // A server may ignore the range.
        self.start_over()
    }

    fn receive(&mut self, response: Response, ask: Ask) -> Result<(), Failure> {
        let size = self.blob.size;
        let host = host_of(response.get_url());
        let mut reader = response.into_reader();
        let mut buffer = vec![0; BUFFER];
        loop {
            let count = match reader.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.client.broken(&host, &error, ask)),
            };
            if self.done + count as u64 > size {
                self.start_over()?;
                return Err(Failure::lasting(format!("it has more than its {size} bytes")));
            }
            let bytes = &buffer[..count];
            self.file.write_all(bytes).map_err(|error| Failure::cannot_write(self.partial, error))?;
            self.checksum.update(bytes);
            self.done += count as u64;
            self.report();
        }
        if self.done < size {
            return Err(Failure::passing(format!("it was cut after {} of {size} bytes", self.done)));
        }
        Ok(())
    }

    fn start_over(&mut self) -> Result<(), Failure> {
        if self.done > 0 {
            // A file that is open for appending cannot be cut on every system.
            File::create(self.partial).map_err(|error| Failure::cannot_write(self.partial, error))?;
        }
        self.done = 0;
        self.checksum = Checksum::new(self.blob);
        Ok(())
    }

    fn report(&self) {
        (self.client.tell)(Progress::Bytes { file: self.path, done: self.done, of: self.blob.size });
    }
}
