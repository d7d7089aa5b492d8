//! `gradzoo audit`.

use rstest::rstest;
use serde_json::Value;

use crate::{Scratch, assert_refused, gradzoo};

const KOHYA: &str = "sd15-lora/kohya/lora.safetensors";

#[test]
fn a_dead_text_encoder_adapter_exits_1_and_a_sound_one_0() {
    assert_eq!(gradzoo(&["audit", KOHYA]).code, 0);
    let scratch = Scratch::new();
    scratch.edit(KOHYA, |bytes| {
        let (header, metadata) = safetensors::SafeTensors::read_metadata(bytes).unwrap();
        for (_, info) in metadata
            .tensors()
            .iter()
            .filter(|(name, _)| name.starts_with("lora_te") && name.contains("lora_up"))
        {
            bytes[8 + header..][info.data_offsets.0..info.data_offsets.1].fill(0);
        }
    });
    let run = gradzoo(&["audit", &scratch.path(KOHYA), "--json", &scratch.path("audit.json"), "--verbose"]);
    assert_eq!((run.code, run.stdout.matches("\n    - lora_te_").count()), (1, 8));
    assert!(run.stdout.contains("in the text encoder: all 8 under `lora_te`"), "{}", run.stdout);
    let json: Value = serde_json::from_slice(&std::fs::read(scratch.path("audit.json")).unwrap()).unwrap();
    assert_eq!(
        (&json["schema"], &json["status"], &json["findings"][0]["kind"]),
        (&1.into(), &"fail".into(), &"zero-up".into())
    );

    // From zero up matrices to trained ones, as after a run that trained only these.
    let codes = [&[][..], &["--expect", "lora_te_*.lora_up"], &["--expect", "lora_up"]]
        .map(|patterns| gradzoo(&[&["audit", &scratch.path(KOHYA), KOHYA], patterns].concat()).code);
    assert_eq!(codes, [0, 0, 1]);
    assert_eq!(gradzoo(&["audit", KOHYA, KOHYA]).code, 1);
}

#[test]
fn it_writes_a_page() {
    let scratch = Scratch::new();
    assert_eq!(gradzoo(&["audit", KOHYA, "--html", &scratch.path("audit.html")]).code, 0);
    assert!(std::fs::read_to_string(scratch.path("audit.html")).unwrap().contains("LoRA, rank"));
}

#[rstest]
#[case(&["absent.safetensors"], &["cannot read absent.safetensors"])]
#[case(&["sd15/case.json"], &["case.json", "`weight_map`"])]
#[case(&["faults"], &["faults", "no tensor of floats"])]
#[case(&[KOHYA, "sd15/unet"], &["sd15/unet", "none of its names"])]
#[case(&[KOHYA, KOHYA, "--expect", "lora_upp"], &["`lora_upp`", "matches no tensor"])]
fn bad_input_exits_2(#[case] arguments: &[&str], #[case] words: &[&str]) {
    assert_refused(&gradzoo(&[&["audit"], arguments].concat()), words);
}
