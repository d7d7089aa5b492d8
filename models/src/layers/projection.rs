//! The layers by which pixels become tokens and back.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::{Device, Tensor};

use super::{Conv, Dense, Init, pixels, tokens};

/// A 1×1 convolution or a linear layer. They compute the same, but their weights differ in rank.
#[derive(Clone, Debug)]
pub(crate) enum Projection {
    Conv(Conv),
    Linear(Dense),
}

impl Projection {
    pub(crate) fn new(init: &mut Init, inputs: usize, outputs: usize, linear: bool) -> Self {
        if linear {
            Self::Linear(Dense::new(init, inputs, outputs))
        } else {
            Self::Conv(Conv::new(init, inputs, outputs, 1))
        }
    }

    pub(crate) fn zeroed(self) -> Self {
        match self {
            Self::Conv(layer) => Self::Conv(layer.zeroed()),
            Self::Linear(layer) => Self::Linear(layer.zeroed()),
        }
    }

    /// `[B, in, H, W]` to `[B, H * W, out]`.
    pub(crate) fn to_tokens(&self, x: Tensor<4>) -> Tensor<3> {
        match self {
            Self::Conv(layer) => tokens(layer.forward(x)),
            Self::Linear(layer) => layer.forward(tokens(x)),
        }
    }

    /// `[B, H * W, in]` to `[B, out, H, W]`.
    pub(crate) fn to_pixels(&self, x: Tensor<3>, height: usize, width: usize) -> Tensor<4> {
        match self {
            Self::Conv(layer) => layer.forward(pixels(x, height, width)),
            Self::Linear(layer) => pixels(layer.forward(x), height, width),
        }
    }
}

/// Applies one expression to whichever layer there is, and wraps the result up again if asked.
macro_rules! either {
    ($projection:expr, $layer:ident => $result:expr) => {
        match $projection {
            Self::Conv($layer) => $result,
            Self::Linear($layer) => $result,
        }
    };
    ($projection:expr, wrap $layer:ident => $result:expr) => {
        match $projection {
            Self::Conv($layer) => Self::Conv($result),
            Self::Linear($layer) => Self::Linear($result),
        }
    };
}

/// A derived `Module` would put the variant's name into the parameters' names.
impl Module for Projection {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        either!(self, layer => layer.visit(visitor));
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        either!(self, wrap layer => layer.map(mapper))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        either!(self, layer => layer.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        either!(self, wrap layer => layer.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        either!(self, wrap layer => layer.to_device(device))
    }

    fn train(self) -> Self {
        either!(self, wrap layer => layer.train())
    }

    fn valid(&self) -> Self {
        either!(self, wrap layer => layer.valid())
    }

    fn materialize(self) -> Self {
        either!(self, wrap layer => layer.materialize())
    }
}

impl ModuleDisplayDefault for Projection {
    fn content(&self, content: Content) -> Option<Content> {
        either!(self, layer => layer.content(content))
    }
}

impl ModuleDisplay for Projection {}
