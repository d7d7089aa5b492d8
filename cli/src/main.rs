//! The `gradzoo` binary: arguments in, text out.

mod args;
mod link;
mod outputs;
mod parity;
mod pipelines;
mod terminal;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use gradzoo_conformance::{Report, Status, Transport, audit, devices};
use gradzoo_ops::{allocator, printable};
use indicatif::ProgressStyle;

use args::{Audit, Check, Cli, Command};
use terminal::{Outcome, print, print_report, say, spinner};

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> ExitCode {
    allocator::keep_freed_memory();
    #[cfg(any(feature = "cuda", feature = "vulkan"))]
    terminal::show_the_log();
    // It outlives all output: once one process of an MPI job has exited with a failure, `mpirun` kills the rest.
    let mut transport = None;
    match Cli::read().map_err(Into::into).and_then(|cli| run(cli, &mut transport)) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            let (prefix, status) = if error.is::<pipelines::Interrupted>() {
                ("", pipelines::INTERRUPTED)
            } else {
                ("error: ", 2)
            };
            say(format_args!("{prefix}{error}"));
            ExitCode::from(status)
        }
    }
}

fn run(Cli { command, device }: Cli, transport: &mut Option<Transport>) -> Outcome {
    let names = device.as_deref();
    let all_devices = || names.map_or_else(devices::from_env, devices::open_all);
    let first_device = || all_devices().map(|mut all| all.remove(0));
    // These compute nothing on a device, but they refuse one that the other commands would refuse.
    let named_devices = || names.map(devices::open_all).transpose();
    match command {
        Command::List { devices: true, .. } => survey(),
        Command::List { faults, .. } => named_devices().map(|_| list(faults))?,
        Command::Audit(options) => named_devices().map(|_| run_audit(&options))?,
        Command::Check(options) => check(&options, names, transport.insert(options.link.transport()?)),
        Command::Parity(options) => options.run(&first_device()?),
        Command::Train(options) => pipelines::train(*options, all_devices()?, transport),
        Command::Sample(options) => pipelines::sample(*options, &first_device()?),
        Command::Demo(options) => pipelines::demo(&options, &first_device()?),
        Command::Bench(options) => {
            print(format_args!("{}\n", options.run(&first_device()?)?))?;
            Ok(true)
        }
    }
}

fn list(faults: bool) -> Outcome {
    let width = gradzoo_zoo::faults().iter().map(|fault| fault.name().len()).max().unwrap_or(0);
    let lines: Vec<_> = if faults {
        gradzoo_zoo::faults()
            .iter()
            .map(|fault| format!("{:width$}  {}\n", fault.name(), fault.summary()))
            .collect()
    } else {
        gradzoo_zoo::cells().iter().map(|cell| format!("{cell}\n")).collect()
    };
    print(lines.concat())?;
    Ok(true)
}

fn survey() -> Outcome {
    devices::survey().iter().try_for_each(|line| print(format_args!("{}\n", printable(line))))?;
    Ok(true)
}

fn check(options: &Check, device: Option<&str>, transport: &Transport) -> Outcome {
    if transport.process() == 0 {
        let files = [&options.json, &options.junit, &options.html].into_iter().flatten().map(AsRef::as_ref);
        gradzoo_ops::files::check_outputs(&Vec::from_iter(files), options.model.as_deref().as_slice())?;
        transport.notes().iter().for_each(|note| say(format_args!("note: {note}")));
    }
    let bar = spinner("loading");
    let mut suite = options.suite().transport(transport.clone());
    if let Some(names) = device {
        suite = suite.device(names);
    }
    let plan = suite.plan()?;
    bar.set_style(
        ProgressStyle::with_template("{spinner} {elapsed} [{bar:24}] {pos}/{len} {wide_msg}")?
            .progress_chars("=> "),
    );
    bar.set_length(plan.cells().len() as u64);
    bar.set_message("cells");
    let report = plan.run(|cell| {
        bar.set_message(cell.id().to_owned());
        bar.inc(1);
    })?;
    bar.finish_and_clear();

    if transport.process() == 0 {
        publish(&report, options)?;
    }
    match report.cells().first().and_then(|cell| cell.skip_reason()) {
        Some(reason) if report.status() == Status::Skipped => {
            Err(format!("no selected cell could run: {reason}").into())
        }
        _ => Ok(report.status() == Status::Pass),
    }
}

fn publish(report: &Report, options: &Check) -> Result<(), Box<dyn Error>> {
    if report.status() != Status::Skipped {
        print_report(report, options.verbose)?;
    }
    // One that cannot be written does not cost the others.
    let saves = [
        options.json.as_deref().map(|path| report.save(path)),
        options.junit.as_deref().map(|path| report.save_junit(path)),
        options.html.as_deref().map(|path| report.save_html(path)),
    ];
    Ok(saves.into_iter().flatten().collect::<Result<(), _>>()?)
}

fn run_audit(options: &Audit) -> Outcome {
    let inputs: Vec<&Path> = [options.file.as_path()].into_iter().chain(options.after.as_deref()).collect();
    let files: Vec<&Path> = options.json.as_deref().into_iter().chain(options.html.as_deref()).collect();
    gradzoo_ops::files::check_outputs(&files, &inputs)?;
    let bar = spinner("reading");
    let audit = match &options.after {
        Some(after) => audit::compare(&options.file, after, &options.expect)?,
        None => audit::inspect(&options.file)?,
    };
    bar.finish_and_clear();
    print_report(&audit, options.verbose)?;
    options.json.iter().try_for_each(|path| audit.save(path))?;
    options.html.iter().try_for_each(|path| audit.save_html(path))?;
    Ok(audit.passed())
}
