//! The cells of the families.

use gradzoo_conformance::Cell;
use gradzoo_families::AnyFamily;

use crate::ZooError;
use crate::extra::{Extra, JOINER};

/// Every cell of the matrix.
pub fn cells() -> Vec<Cell> {
    AnyFamily::ALL.iter().flat_map(|&family| cells_of(family, &[1, 2])).collect()
}

pub(crate) fn cells_of(family: AnyFamily, ranks: &[usize]) -> Vec<Cell> {
    Cell::matrix_on(family.name(), family.settings(), ranks)
}

/// Those of the family with the `technique` of this name. Hallo has none, since `train` does not take it.
pub(crate) fn cells_with(family: AnyFamily, technique: &str, ranks: &[usize]) -> Result<Vec<Cell>, ZooError> {
    let (extra, mut settings) = (Extra::named(technique)?, family.settings().to_vec());
    settings.retain(|&adapters| extra.applies_to(adapters) && matches!(family, AnyFamily::Diffusion(_)));
    Ok(Cell::matrix_on(&format!("{}{JOINER}{technique}", family.name()), &settings, ranks))
}
