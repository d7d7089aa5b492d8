//! The `gradzoo` binary: arguments in, text out.

mod args;

use std::error::Error;
use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use gradzoo_conformance::{Status, audit, zoo};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use args::{Audit, Check, Cli, Command};

/// Whether all was well, or why the command could not say.
type Outcome = Result<bool, Box<dyn Error>>;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::List { faults } => list(faults),
        Command::Check(options) => check(&options),
        Command::Parity { case_dir } => parity(&case_dir),
        Command::Audit(options) => run_audit(&options),
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn list(faults: bool) -> Outcome {
    let width = zoo::faults().iter().map(|fault| fault.name().len()).max().unwrap_or(0);
    let lines: Vec<_> = match faults {
        true => zoo::faults()
            .iter()
            .map(|fault| format!("{:width$}  {}\n", fault.name(), fault.summary()))
            .collect(),
        false => zoo::cells().iter().map(|cell| format!("{cell}\n")).collect(),
    };
    print(lines.concat())?;
    Ok(true)
}

fn check(options: &Check) -> Outcome {
    let bar = spinner("loading");
    let plan = options.suite().plan()?;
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

    if report.status() != Status::Skipped {
        print_report(&report, options.verbose)?;
    }
    // One that cannot be written does not cost the others.
    let saves = [
        options.json.as_deref().map(|path| report.save(path)),
        options.junit.as_deref().map(|path| report.save_junit(path)),
        options.html.as_deref().map(|path| report.save_html(path)),
    ];
    saves.into_iter().flatten().collect::<Result<(), _>>()?;
    match report.cells().first().and_then(|cell| cell.skip_reason()) {
        Some(reason) if report.status() == Status::Skipped => {
            Err(format!("no selected cell could run: {reason}").into())
        }
        _ => Ok(report.status() == Status::Pass),
    }
}

fn parity(case: &std::path::Path) -> Outcome {
    let parity = zoo::parity(case)?;
    print(&parity)?;
    Ok(parity.passed())
}

fn run_audit(options: &Audit) -> Outcome {
    let bar = spinner("reading");
    let audit = match &options.after {
        Some(after) => audit::compare(&options.file, after, &options.expect)?,
        None => audit::inspect(&options.file)?,
    };
    bar.finish_and_clear();
    print_report(&audit, options.verbose)?;
    options.json.iter().try_for_each(|path| audit.save(path))?;
    Ok(audit.passed())
}

/// It draws on stderr, and only if that is a terminal.
fn spinner(message: &'static str) -> ProgressBar {
    let bar = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

fn print_report(report: impl Display, verbose: bool) -> std::io::Result<()> {
    if verbose { print(format_args!("{report:#}")) } else { print(report) }
}

/// A reader that has seen enough, such as `head`, does not change the exit status.
fn print(text: impl Display) -> std::io::Result<()> {
    match write!(std::io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
