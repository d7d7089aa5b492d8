//! The cells of the families.

use gradzoo_conformance::Cell;
use gradzoo_families::AnyFamily;

/// Every cell of the matrix.
pub fn cells() -> Vec<Cell> {
    AnyFamily::ALL.iter().flat_map(|&family| cells_of(family, &[1, 2])).collect()
}

pub(crate) fn cells_of(family: AnyFamily, ranks: &[usize]) -> Vec<Cell> {
    Cell::matrix_on(family.name(), family.settings(), ranks)
}
