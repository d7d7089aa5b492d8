//! The way to a tensor's memory, whether or not a program's cargo features wrap the backend in Burn's fusion.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, StreamId, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_fusion::{Fusion, FusionBackend, NoOp};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};

/// A backend that is, or lies over, the one that holds the memory.
pub(crate) trait Under: Backend {
    type Plain: Backend;

    const HAS_FUSION: bool;

    fn take_out(tensor: FloatTensor<Self>) -> FloatTensor<Self::Plain>;

    fn put_back(tensor: FloatTensor<Self::Plain>) -> FloatTensor<Self>;
}

impl Under for CubeBackend {
    type Plain = Self;

    const HAS_FUSION: bool = false;

    fn take_out(tensor: FloatTensor<Self>) -> FloatTensor<Self> {
        tensor
    }

    fn put_back(tensor: FloatTensor<Self>) -> FloatTensor<Self> {
        tensor
    }
}

impl<B: FusionBackend> Under for Fusion<B> {
    type Plain = B;

    const HAS_FUSION: bool = true;

    fn take_out(tensor: FloatTensor<Self>) -> FloatTensor<B> {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }

    fn put_back(tensor: FloatTensor<B>) -> FloatTensor<Self> {
        let client = burn_fusion::get_client::<B>(&tensor.device());
        let (shape, dtype) = (tensor.shape(), tensor.dtype());
        let register = || client.register_tensor_handle(B::float_tensor_handle(tensor));
        let creation = OperationIr::Init(InitOperationIr::create(shape, dtype, register));
        client.register(StreamId::current(), creation, NoOp::<B>::new()).output()
    }
}
