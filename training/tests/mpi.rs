//! MPI's ranks. Each test starts itself again under `mpirun`.

use std::process::Command;
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use gradzoo_ops::{AnyTensor, Rng, stats};
use gradzoo_training::{
    Collective, CollectiveError, LossError, Objective, Optimizer, StepConfig, Trainer, Transport,
};

const OPTIONS: [&str; 13] = [
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "btl",
    "self,vader",
    "--mca",
    "oob_tcp_if_include",
    "lo",
    // A large message then needs its sender to the end, as it does between hosts.
    "--mca",
    "btl_vader_single_copy_mechanism",
    "none",
];
const DONE: &str = "this rank is done";

/// Runs `body` in three processes, `finishing` of which must get through it.
fn in_three_processes(timeout: u64, finishing: usize, body: impl FnOnce(&Transport)) {
    let transport = Transport::from_env(Duration::from_secs(timeout)).unwrap();
    if transport.processes().is_some() {
        body(&transport);
        println!("{DONE}");
        // After a timeout, the first process to exit has the others killed.
        return std::thread::sleep(Duration::from_secs(if finishing < 3 { 5 } else { 0 }));
    }
    let test = std::thread::current().name().unwrap().to_owned();
    // Jobs that share it make and remove the same folder in it.
    let scratch = tempfile::tempdir().unwrap();
    let mut mpirun = Command::new("mpirun");
    mpirun.env("TMPDIR", scratch.path());
    mpirun.args(OPTIONS).args(["-np", "3"]).arg(std::env::current_exe().unwrap());
    let output = mpirun.args(["--exact", &test, "--nocapture"]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!((text.matches(DONE).count(), output.status.success()), (finishing, finishing == 3), "{text}");
}

fn connect(transport: &Transport) -> Box<dyn Collective> {
    transport.connect(3, &[Device::flex()]).unwrap().remove(0).1
}

/// One is larger than a bucket, one has another type, and the last bucket has fewer elements than there are ranks.
fn tensors_of(rank: usize) -> Vec<AnyTensor> {
    let mut rng = Rng::new(rank as u64);
    let shapes: [&[usize]; 5] = [&[3, 5], &[7_000_001], &[2, 2, 2], &[11], &[2]];
    let mut tensors = Vec::from_iter(shapes.map(|shape| rng.normal(shape, 1.0, &Device::flex())));
    tensors[3] = tensors[3].clone().cast(DType::BF16);
    tensors
}

fn bits(tensors: impl IntoIterator<Item = AnyTensor>) -> Vec<(Vec<usize>, u128)> {
    tensors.into_iter().map(|tensor| (tensor.shape(), stats::fingerprint(&tensor))).collect()
}

#[test]
fn every_rank_gets_the_bits_of_a_sum_in_their_order() {
    in_three_processes(120, 3, |transport| {
        let (mut rank, own) = (connect(transport), tensors_of(transport.process()));
        assert_eq!(rank.gather(vec![9; transport.process()]).unwrap(), [&[][..], &[9], &[9, 9]]);
        assert_eq!(bits(rank.broadcast(own.clone()).unwrap()), bits(tensors_of(0)));
        let expected =
            tensors_of(0).into_iter().zip(tensors_of(1)).zip(tensors_of(2)).map(|((a, b), c)| a + b + c);
        assert_eq!(bits(rank.sum(own).unwrap()), bits(expected));
    });
}

/// A batch is its gradient and its number of samples.
struct Slope;

impl Objective<Param<Tensor<1>>> for Slope {
    type Batch = (f64, f64);

    fn loss(
        &self,
        weight: &Param<Tensor<1>>,
        batch: &(f64, f64),
        _: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        Ok(weight.val() * batch.0)
    }

    fn weight(&self, batch: &(f64, f64)) -> f64 {
        batch.1
    }
}

#[test]
fn uneven_shares_give_the_mean_over_all_samples() {
    in_three_processes(120, 3, |transport| {
        let device = Device::flex().autodiff();
        let start = Param::from_data([10.0 + transport.process() as f32], &device);
        let config =
            StepConfig::new().optimizer(Optimizer::from_burn(SgdConfig::new().build())).learning_rate(1.0);
        let mut trainer = Trainer::distributed(&start, &device, config, connect(transport)).unwrap();
        let batches: [&[_]; 3] = [&[(8.0, 1.0)], &[], &[(4.0, 2.0), (16.0, 5.0)]];
        trainer.step(&Slope, batches[transport.process()]).unwrap();
        assert_eq!(trainer.model().val().into_scalar::<f32>(), 10.0 - (8.0 + 8.0 + 80.0) / 8.0);
    });
}

#[test]
fn ranks_that_are_out_of_step_or_gone_are_noticed() {
    in_three_processes(120, 3, |transport| {
        let is_odd_one = transport.process() == 1;
        let zeros = |length: usize| vec![Tensor::<1>::zeros([length], &Device::flex()).into()];
        let mut rank = connect(transport);
        assert!(matches!(rank.sum(zeros(2 + usize::from(is_odd_one))), Err(CollectiveError::OutOfStep(_))));
        let other_call = if is_odd_one { rank.broadcast(zeros(2)) } else { rank.sum(zeros(2)) };
        assert!(matches!(other_call, Err(CollectiveError::OutOfStep(_))));

        // First it drops a connection, and then it leaves without making the next.
        let mut rank = connect(transport);
        if !is_odd_one {
            assert_eq!(rank.gather(Vec::new()), Err(CollectiveError::Lost(1)));
            assert_eq!(connect(transport).gather(Vec::new()), Err(CollectiveError::Lost(1)));
        }
    });
}

#[test]
fn a_rank_that_hangs_is_named_after_the_timeout() {
    in_three_processes(10, 2, |transport| {
        let (mut rank, start) = (connect(transport), Instant::now());
        if transport.process() == 1 {
            std::thread::sleep(Duration::from_secs(300));
        }
        for _ in 0..3 {
            assert_eq!(rank.gather(Vec::new()), Err(CollectiveError::Timeout(1, transport.timeout())));
        }
        assert!(start.elapsed() < 2 * transport.timeout());
    });
}

#[test]
fn so_is_one_that_stops_in_the_middle_of_a_message() {
    in_three_processes(10, 2, |transport| {
        let shell = |script| Command::new("sh").args(["-c", script]).status().unwrap();
        let mut rank = connect(transport);
        rank.gather(Vec::new()).unwrap();
        if transport.process() == 0 {
            // It finds the start of the message when it goes on.
            shell("sleep 0.3; kill -STOP $PPID; sleep 3; kill -CONT $PPID; sleep 0.5");
        }
        if transport.process() == 1 {
            shell("sleep 1");
            // Its last word is that it waits for rank 0.
            std::thread::spawn(move || shell("sleep 1; kill -STOP $PPID"));
            rank.gather(vec![0; 1 << 20]).ok();
            std::thread::sleep(Duration::from_secs(300));
        }
        // Rank 2 has all of that message. It goes on to wait for rank 0, which gives up first.
        let error = rank.gather(Vec::new()).err().or_else(|| {
            shell("sleep 0.5");
            rank.gather(Vec::new()).err()
        });
        assert_eq!(error, Some(CollectiveError::Timeout(1, transport.timeout())));
    });
}
