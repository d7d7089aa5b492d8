//! Declarations that do not fit their model.

use gradzoo_verdicts::{Declaration, DeclarationError, Factor, Param, Role, Scope, Verdict};

use crate::table::{exemption, param};

fn resolve(declaration: &Declaration) -> Result<Scope, DeclarationError> {
    declaration.resolve(vec![
        param("embed.weight", &[10, 4], Role::Table),
        Param { factor: Some(Factor::Down), ..param("embed.lora_A.weight", &[2, 4], Role::Other) },
        param("norm.running_mean", &[4], Role::Buffer),
        param("head.weight", &[4, 4], Role::Other),
    ])
}

fn error(declaration: &Declaration) -> String {
    resolve(declaration).unwrap_err().to_string()
}

fn expected(declaration: &Declaration) -> Vec<String> {
    resolve(declaration).unwrap().expected().map(|param| param.name.clone()).collect()
}

fn exempting(trains: &str, verdict: Verdict, pattern: &str) -> Declaration {
    Declaration { exemptions: vec![exemption(verdict, pattern)], ..Declaration::expecting([trains]) }
}

#[test]
fn every_pattern_must_parse_and_match_a_parameter() {
    assert!(error(&Declaration::expecting(["{head"])).starts_with("`{head` is not a valid pattern"));
    assert_eq!(error(&Declaration::expecting(["head", "haed"])), "the pattern `haed` matches no parameter");
    assert_eq!(error(&Declaration::expecting(["norm"])), "the pattern `norm` matches no parameter");
    assert_eq!(expected(&Declaration::expecting(["head"])), ["head.weight"]);
}

#[test]
fn something_must_be_left_to_train() {
    assert_eq!(error(&Declaration::default()), "nothing is expected to train");
    assert_eq!(error(&exempting("head", Verdict::Frozen, "head")), "nothing is expected to train");
    assert_eq!(expected(&exempting("*", Verdict::Frozen, "embed")), ["head.weight"]);
}

#[test]
fn an_exemption_must_name_what_trains_unless_adapters_do() {
    let declaration = exempting("lora_A", Verdict::Inert, "head");
    assert_eq!(error(&declaration), "the pattern `head` matches no parameter that is expected to train");
    assert_eq!(expected(&Declaration { is_adapted: true, ..declaration }), ["embed.lora_A.weight"]);
}

#[test]
fn a_running_statistic_can_be_declared_averaged() {
    let scope = resolve(&exempting("head", Verdict::Averaged, "norm")).unwrap();
    assert!(scope.get("norm.running_mean").unwrap().is_exempt(Verdict::Averaged));
}

#[test]
fn a_declared_row_must_exist() {
    let with_row = |row| Declaration {
        rows: vec![("embed.weight".to_owned(), vec![row])],
        ..Declaration::expecting(["*"])
    };
    assert_eq!(error(&with_row(10)), "row 10 of `embed.weight`");
    assert_eq!(resolve(&with_row(9)).unwrap().get("embed.weight").unwrap().rows, Some([9].into()));
}

#[test]
fn the_rows_of_a_table_do_not_bind_its_adapter() {
    let rows = vec![("embed".to_owned(), vec![9])];
    let scope =
        resolve(&Declaration { rows, is_adapted: true, ..Declaration::expecting(["lora_A"]) }).unwrap();
    assert_eq!(scope.get("embed.lora_A.weight").unwrap().rows, None);
}
