//! The rules on ranks and on a whole run.

use gradzoo_verdicts::Verdict;
use gradzoo_verdicts::facts::{BlockRuns, Leak, Resumption, RunFacts};
use gradzoo_verdicts::observation::{Observation, RankObservation, ReferenceLoss, Stage, StepObservation};

use crate::table::*;

const RANK: RankObservation =
    RankObservation { loss: 2.0, loss_scale: 1.0, skipped_steps: 0, lost_strategy: false, twin: None };

fn with_second_rank(second: RankObservation) -> Table {
    let mut step = StepObservation::new(Stage::Primed);
    step.ranks = vec![RANK, second];
    step.reference = Some(ReferenceLoss { loss: 2.0, rounding: 1e-4 });
    let mut table = Table::sound();
    table.judge.observe(step);
    table
}

fn with_run(learn: impl FnOnce(&mut RunFacts)) -> Table {
    let mut table = Table::sound();
    learn(table.judge.run_facts());
    table
}

mod loss {
    use super::*;

    #[test]
    fn every_ranks_loss_must_be_the_references() {
        let table = |loss| with_second_rank(RankObservation { loss, ..RANK });
        table(2.0002).run_fails(Verdict::WrongLoss);
        table(f64::NAN).run_fails(Verdict::NonFinite);
        table(2.00005).passes();
    }
}

mod ranks {
    use super::*;

    #[test]
    fn a_tensor_must_be_the_same_on_all_ranks() {
        let table = |differs_on_rank| Table::matrix().primed(Observation { differs_on_rank, ..moved() });
        table(Some(1)).fails(Verdict::ReplicaDrift);
        table(None).passes();
        Table::frozen().facts(|facts| facts.differs_on_rank = Some(1)).fails(Verdict::ReplicaDrift);
    }

    #[test]
    fn ranks_must_skip_the_same_steps() {
        with_second_rank(RankObservation { skipped_steps: 1, ..RANK }).run_fails(Verdict::ReplicaDrift);
        with_second_rank(RankObservation { loss_scale: 0.5, ..RANK }).run_fails(Verdict::ReplicaDrift);
        with_second_rank(RANK).passes();
    }

    #[test]
    fn ranks_must_see_other_data() {
        with_second_rank(RankObservation { twin: Some(0), ..RANK }).run_fails(Verdict::SameData);
        with_second_rank(RankObservation { twin: None, ..RANK }).passes();
    }
}

mod recomputed {
    use super::*;

    fn replayed() -> BlockRuns {
        BlockRuns { path: "blocks.0".to_owned(), with_graph: 1, without_graph: 1, ..BlockRuns::default() }
    }

    fn with_block(block: BlockRuns) -> Table {
        with_run(|run| run.blocks.push(block))
    }

    #[test]
    fn a_block_must_be_called_and_replayed() {
        with_block(BlockRuns { without_graph: 0, ..replayed() }).run_fails(Verdict::NoRecomputation);
        with_block(BlockRuns { is_bypassed: true, ..replayed() }).run_fails(Verdict::NoRecomputation);
        with_block(replayed()).passes();
    }

    #[test]
    fn a_replay_must_equal_the_first_pass() {
        let table = with_block(BlockRuns { replay_differs: true, ..replayed() });
        table.run_fails(Verdict::WrongGradient);
        assert!(table.detail().ends_with("the block `blocks.0`"));
    }

    #[test]
    fn the_loss_must_keep_the_strategy() {
        with_second_rank(RankObservation { lost_strategy: true, ..RANK }).run_fails(Verdict::NoRecomputation);
        with_second_rank(RankObservation { lost_strategy: false, ..RANK }).passes();
    }
}

mod listed {
    use super::*;

    #[test]
    fn an_unlisted_leaf_fails_even_without_a_name() {
        let named = with_run(|run| run.unlisted = Some(vec!["skipped.weight".to_owned()]));
        named.run_fails(Verdict::Unlisted);
        assert_eq!(named.report().findings()[0].params(), ["skipped.weight"]);
        with_run(|run| run.unlisted = Some(Vec::new())).run_fails(Verdict::Unlisted);
        with_run(|run| run.unlisted = None).passes();
    }
}

mod independence {
    use super::*;

    fn leaking(causal_axis: Option<usize>, change: f64) -> Table {
        with_run(|run| run.leaks.push(Leak { causal_axis, from: 3, to: 1, change, rounding: 1e-5 }))
    }

    #[test]
    fn a_sample_must_not_see_another() {
        leaking(None, 2e-5).run_fails(Verdict::BatchMixing);
        leaking(None, 1e-5).passes();
    }

    #[test]
    fn a_position_must_not_see_a_later_one() {
        leaking(Some(1), 2e-5).run_fails(Verdict::FutureLeak);
        leaking(Some(1), 1e-5).passes();
    }
}

mod resumed {
    use super::*;

    fn resumed(resumption: Resumption) -> Table {
        with_run(|run| run.resumption = Some(resumption))
    }

    #[test]
    fn a_resumed_run_must_equal_one_that_went_on() {
        resumed(Resumption::TensorDiffers(NAME.to_owned())).run_fails(Verdict::ReloadDiffers);
        resumed(Resumption::OutputDiffers).run_fails(Verdict::ReloadDiffers);
        resumed(Resumption::Departs(NAME.to_owned())).run_fails(Verdict::ReloadDiffers);
        resumed(Resumption::Same).passes();
    }

    #[test]
    fn on_a_gpu_it_may_depart_a_little() {
        resumed(Resumption::Distance(0.03)).run_fails(Verdict::ReloadDiffers);
        resumed(Resumption::Distance(0.01)).passes();
    }

    #[test]
    fn an_error_while_saving_is_reported_as_that() {
        for failure in [Resumption::ModelNotSaved, Resumption::StateNotSaved] {
            let table = resumed(failure("no space left".to_owned()));
            table.run_fails(Verdict::SaveFailed);
            assert!(table.detail().ends_with("no space left"));
        }
    }
}
