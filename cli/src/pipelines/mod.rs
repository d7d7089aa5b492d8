//! `train`, `sample` and `demo`.

mod demo;
mod model;
mod progress;
mod sample;
mod train;

use std::sync::atomic::Ordering;

use gradzoo_conformance::Transport;
use gradzoo_conformance::devices::Device;
use gradzoo_pipelines::{Ending, Event};

use crate::terminal::{Outcome, print, say};
pub(crate) use demo::{Demo, demo};
use progress::Progress;
pub(crate) use sample::{Sample, sample};
pub(crate) use train::{Train, unsupported};

/// What a shell gives for Ctrl-C.
pub(crate) const INTERRUPTED: u8 = 130;

/// A run that has saved and stopped.
#[derive(Debug)]
pub(crate) struct Interrupted(u64);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "interrupted after step {}; the same command with --resume goes on", self.0)
    }
}

impl std::error::Error for Interrupted {}

pub(crate) fn train(options: Train, devices: Vec<Device>, transport: &mut Option<Transport>) -> Outcome {
    let transport = transport.insert(options.link.transport()?).clone();
    let ((mut tune, notes), progress) = (options.fine_tune(), Progress::new());
    (tune.devices, tune.transport) = (devices, transport);
    for note in notes.iter().filter(|_| tune.transport.process() == 0) {
        progress.show(Event::Note(note));
    }
    let (interrupt, has_begun) = (tune.interrupt.clone(), std::sync::Once::new());
    let handler = move || {
        if interrupt.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        say("saving after this step; press Ctrl-C again to stop at once");
    };
    let listen = || has_begun.call_once(|| drop(ctrlc::set_handler(handler.clone())));
    // Only the first process is told of the steps, and a signal to any must let it save.
    if tune.transport.process() > 0 {
        listen();
    }
    // Until the first step there is nothing to save, so Ctrl-C ends the process at once.
    let ending = tune.run(&|event| {
        if matches!(event, Event::Step { .. }) {
            listen();
        }
        progress.show(event);
    });
    drop(progress);
    match ending {
        Ok(Ending::Interrupted(step)) => Err(Interrupted(step).into()),
        Ok(Ending::NotTraining(report)) => {
            report.iter().try_for_each(|report| {
                print(format_args!("{report}the run was stopped, since it is not training\n"))
            })?;
            Ok(false)
        }
        Ok(_) if tune.transport.process() > 0 => Ok(true),
        Ok(_) => Ok(print(format_args!("the result is in {}\n", tune.output.display())).map(|()| true)?),
        Err(error) if error.is_finding() && tune.transport.process() > 0 => Ok(false),
        Err(error) if error.is_finding() => {
            Ok(print(format_args!("the run was stopped, and has saved no result: {error}\n"))
                .map(|()| false)?)
        }
        Err(error) => Err(error.into()),
    }
}
