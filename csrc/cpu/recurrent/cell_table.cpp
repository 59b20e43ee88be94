// The table of all cells. setup.py includes each header of cells/ ahead of this file, so a new one needs no edit here.
#include <array>
#include <stdexcept>
#include <string>

#include "cpu/entries.h"
#include "cpu/recurrent/cell.h"

namespace fastmc::FASTMC_ISA {
namespace {

template <int... index>
constexpr std::array<Cell, sizeof...(index)> table_of(std::integer_sequence<int, index...>) {
  return {kCell<index>...};
}

constexpr auto kTable = table_of(std::make_integer_sequence<int, __COUNTER__>());

}  // namespace

const Cell& find_cell(const char* name) {
  for (const Cell& cell : kTable) {
    if (std::strcmp(cell.name, name) == 0) return cell;
  }
  throw std::invalid_argument(std::string("fastmc: there is no kernel for the cell ") + name);
}

CellSummary summarise_cell(size_t index) {
  return index < kTable.size() ? CellSummary{kTable[index].name, kTable[index].record_slots} : CellSummary{};
}

}  // namespace fastmc::FASTMC_ISA
