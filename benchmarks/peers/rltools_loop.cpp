// Six RLtools PPO clients under FedAvg, on its own Pendulum. rltools_loop.py builds and runs this,
// and defines COPIES.

// The order matters: a template only finds the operations that were declared before it.
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>

#include <array>
#include <iostream>
#include <string>
#include <vector>

namespace rlt = rl_tools;
namespace ppo = rlt::rl::algorithms::ppo;
namespace envs = rlt::rl::environments;

using Device = rlt::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Floats = rlt::numeric_types::Policy<float>;
using Random = Device::SPEC::RANDOM::ENGINE<>;
using Pendulum = envs::Pendulum<envs::pendulum::Specification<float, Index>>;

constexpr Index CLIENTS = 6, STEPS = 2048;
static_assert(STEPS % COPIES == 0, "The copies must share the steps evenly.");

// RLtools' defaults give the rest: two networks of [64, 64] with ReLU, Adam, and the clipped ratio.
struct Settings : ppo::loop::core::DefaultParameters<Floats, Index, Pendulum> {
    static constexpr Index N_ENVIRONMENTS = COPIES;
    static constexpr Index ON_POLICY_RUNNER_STEPS_PER_ENV = STEPS / COPIES;
    static constexpr Index EPISODE_STEP_LIMIT = Pendulum::EPISODE_STEP_LIMIT;
    static constexpr Index BATCH_SIZE = 128;
    struct PPO_PARAMETERS : ppo::DefaultParameters<Floats, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = 10;
        static constexpr float GAMMA = 0.9;  // RLtools does not scale rewards
        static constexpr float ACTION_ENTROPY_COEFFICIENT = 0;
    };
};

using Config = ppo::loop::core::Config<Floats, Index, Random, Pendulum, Settings>;
using Client = Config::State<Config>;
using Weights = std::vector<float*>;

Device device;

// The address of each weight of a client's actor and critic.
Weights weights_of(Client& client) {
    Weights weights;
    auto add = [&](auto& tensor) {
        for (Index i = 0; i < std::decay_t<decltype(tensor)>::SPEC::SIZE; i++)
            weights.push_back(rlt::data(tensor) + i);
    };
    auto add_layers = [&](auto&... layers) {
        ((add(layers.weights.parameters), add(layers.biases.parameters)), ...);
    };
    auto& actor = rlt::get_last_layer(client.ppo.actor);
    auto& critic = rlt::get_last_layer(client.ppo.critic);
    add_layers(actor.input_layer, actor.hidden_layers[0], actor.output_layer);
    add_layers(critic.input_layer, critic.hidden_layers[0], critic.output_layer);
    add(actor.log_std.parameters);
    return weights;
}

void average(const std::array<Weights, CLIENTS>& everyone) {
    for (Index i = 0; i < everyone[0].size(); i++) {
        float total = 0;
        for (auto& weights : everyone) total += *weights[i];
        for (auto& weights : everyone) *weights[i] = total / CLIENTS;
    }
}

int main(int, char** arguments) {
    static std::array<Client, CLIENTS> clients;
    std::array<Weights, CLIENTS> weights;
    for (Index i = 0; i < CLIENTS; i++) {
        rlt::malloc(device, clients[i]);
        rlt::init(device, clients[i], i);
        weights[i] = weights_of(clients[i]);
        for (Index j = 0; j < weights[i].size(); j++) *weights[i][j] = *weights[0][j];
    }
    for (int rounds = std::stoi(arguments[1]); rounds > 0; rounds--) {
        float rewards = 0;
        for (auto& client : clients) {
            rlt::step(device, client);
            rewards += rlt::sum(device, client.on_policy_runner_dataset.rewards);
        }
        average(weights);
        float mean_return = rewards / (CLIENTS * STEPS) * Pendulum::EPISODE_STEP_LIMIT;
        std::cout << "round {\"train_return\": " << mean_return << "}" << std::endl;
        std::string line;
        std::getline(std::cin, line);
    }
}
