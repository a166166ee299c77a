// A node of libtorch's autograd graph whose backward pass is a Rust closure.
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shim.h"

using at::Tensor;
using torch::autograd::variable_list;

namespace {

// It takes the outputs' gradients, and leaves null for an input that gets none.
using Run = const char* (*)(void* closure, Tensor* const* of_outputs, Tensor** of_inputs);
using Closure = std::unique_ptr<void, void (*)(void*)>;

struct ClosureBackward : torch::autograd::Node {
  Closure closure;
  Run run;

  ClosureBackward(Closure closure, Run run) : closure(std::move(closure)), run(run) {}

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(closure, "this graph has gone backward already");
    std::vector<Tensor*> given, made(num_outputs(), nullptr);
    for (size_t index = 0; index < gradients.size(); ++index)
      given.push_back(new Tensor(gradients[index].defined() ? std::move(gradients[index])
                                                            : input_metadata(index).zeros_like()));
    Closure spent = std::move(closure);
    const char* failure = run(spent.get(), given.data(), made.data());
    TORCH_CHECK(!failure, failure);
    variable_list found;
    for (Tensor* one : made) found.push_back(one ? *std::unique_ptr<Tensor>(one) : Tensor());
    return found;
  }
};

}  // namespace

extern "C" bool gs_grad_mode() { return at::GradMode::is_enabled(); }

// It owns `closure`, whatever happens. An input may be null. Each output gains the node as its
// history, and stops being a view, whose history would be its base's.
extern "C" const char* gs_attach(const Tensor* const* inputs, size_t input_count,
                                 Tensor* const* outputs, size_t output_count, void* closure,
                                 Run run, void (*drop)(void*)) {
  Closure owned(closure, drop);
  return caught([&] {
    auto node = std::make_shared<ClosureBackward>(std::move(owned), run);
    for (size_t index = 0; index < input_count; ++index)
      node->add_next_edge(inputs[index] ? torch::autograd::impl::gradient_edge(*inputs[index])
                                        : torch::autograd::Edge());
    for (size_t index = 0; index < output_count; ++index) {
      *outputs[index] = outputs[index]->variable_data();
      torch::autograd::set_history(*outputs[index], node);
    }
  });
}
