// What a step was counted to send, hold and compute, set beside the formulas.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "bench/json.h"
#include "patterns/trainer.h"

namespace shardbench {

struct RankAccount {
  int pp_rank = 0;
  int ring_rank = 0;
  int ep_rank = 0;
  int tp_rank = 0;
  int ep_group = 0;  // the first rank in it
  std::map<std::string, int64_t> bytes_sent;
  int64_t state_bytes = 0;
  int64_t offloaded_state_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t peak_pinned_bytes = 0;
  double attention_flops = 0;  // of the forward pass
  int peak_live = 0;
  // This rank's tokens, by expert, over all its layers and microbatches.
  std::vector<int64_t> chosen;
  std::vector<int64_t> kept;
  int64_t padded_rows = 0;
};

void to_json(Json& json, const RankAccount& account);
void from_json(const Json& json, RankAccount& account);

class Accountant : public Interceptor {
 public:
  void issue(const Operation& operation, Stream& stream, const std::function<void()>& launch) override;
  void begin_step() { *this = {}; }
  // Call right after the step. `counts` is RoutingTables::read_counts().
  RankAccount account(const Job& job, const Compute& compute, const Trainer& trainer,
                      const std::vector<std::vector<int32_t>>& counts) const;

 private:
  std::map<std::string, int64_t> bytes_sent_;
  double attention_flops_ = 0;
};

// Result keys for all ranks' accounts. If a count differs from its formula, `reason` says which.
Json reconcile(const Job& job, const std::vector<RankAccount>& accounts);

}  // namespace shardbench
