//! Data sets, fine-tuning and sampling.
