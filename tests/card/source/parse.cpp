// Reads the PTX that Triton writes. Declarations of registers are skipped: a name gets a register at its first use.
#include <cstring>
#include <sstream>

#include "ptx.h"

namespace {

struct Token {
  std::string text;
  int file, line, ptx_line;
};

bool in_word(const std::string& s, size_t i) {
  if (s[i] == ':') return s[i + 1] == ':' || (i && s[i - 1] == ':');
  return isalnum(s[i]) || strchr("_$%.", s[i]);
}

std::vector<Token> tokenize(const std::string& text, Module& module) {
  std::vector<Token> tokens;
  std::istringstream lines(text);
  int file = 0, line = 0, ptx_line = 0, number;
  char path[1024];
  for (std::string s; std::getline(lines, s);) {
    ptx_line++;
    if (sscanf(s.c_str(), " .section %1023s", path) == 1) break;  // only debug information follows
    if (sscanf(s.c_str(), " .loc %d %d", &file, &line) == 2) continue;
    if (sscanf(s.c_str(), " .file %d \"%1023[^\"]", &number, path) == 2) {
      module.files[number] = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
      continue;
    }
    s = s.substr(0, s.find("//"));
    for (size_t i = 0, end; i < s.size(); i = end) {
      for (end = i + 1; in_word(s, i) && end < s.size() && in_word(s, end);) end++;
      if (!isspace(s[i])) tokens.push_back({s.substr(i, end - i), file, line, ptx_line});
    }
  }
  return tokens;
}

Type type_named(const std::string& name) {
  if (name == "pred") return {'p', 1};
  const size_t digits = name.find_first_of("123456789");
  const std::string letters = name.substr(0, digits);
  const char kind = letters == "bf" ? 'B' : letters == "tf" ? 'T' : letters.size() == 1 ? letters[0] : 0;
  if (digits == std::string::npos || !kind || !strchr("busfBT", kind)) return {};
  return {kind, atoi(&name[digits]), name.back() == '2' && name[name.size() - 2] == 'x' ? 2 : 1};
}

uint64_t number(const std::string& s) {
  const bool float_bits = s.size() > 2 && s[0] == '0' && strchr("fFdD", s[1]);
  if (!float_bits && s.find('.') != std::string::npos) throw Fault("not simulated: the decimal number " + s);
  return float_bits ? strtoull(&s[2], nullptr, 16) : strtoull(s.c_str(), nullptr, 0);
}

class Parser {
 public:
  Parser(const std::string& text, Module& module) : module(module), tokens(tokenize(text, module)) {
    while (at < tokens.size()) {
      const std::string word = take();
      if (word == ".entry" || word == ".func") read_function();
    }
  }

 private:
  Module& module;
  std::vector<Token> tokens;
  size_t at = 0;
  Function function;
  std::map<std::string, int> registers, labels;
  std::map<uint64_t, int> constants;
  std::map<std::string, Parameter> parameters;

  const std::string& peek() { return tokens.at(at).text; }
  const std::string& take() { return tokens.at(at++).text; }
  bool accept(const char* text) { return peek() == text && ++at; }

  int constant(uint64_t value) {
    auto [entry, is_new] = constants.try_emplace(value, function.registers);
    if (is_new) function.constants.push_back({function.registers++, value});
    return entry->second;
  }

  int read_register() {
    if (accept("-")) return constant(-number(take()));
    const std::string name = take();
    if (isdigit(name[0])) return constant(number(name));
    if (name == "global_smem") return constant(SHARED_START);
    if (parameters.count(name)) return constant(parameters[name].offset);
    auto [entry, is_new] = registers.try_emplace(name, function.registers);
    if (!is_new) return entry->second;
    if (name[0] == '%' && !isdigit(name.back())) function.special_registers.push_back({function.registers, name});
    return function.registers++;
  }

  // Reads what follows ".param", and gives the parameter a place in each thread's parameter memory.
  Parameter read_parameter() {
    int bytes = 0;
    while (peek()[0] == '.' || isdigit(peek()[0])) bytes = std::max(bytes, type_named(take().substr(1)).bits / 8);
    const std::string name = take();
    if (accept("[")) bytes *= number(take()), take();
    const Parameter parameter = parameters[name] = {function.parameter_bytes, bytes};
    function.parameter_bytes += (bytes + 15) / 16 * 16;
    return parameter;
  }

  std::vector<Parameter> read_parameters() {
    std::vector<Parameter> list;
    if (accept("("))
      while (!accept(")"))
        if (take() == ".param") list.push_back(read_parameter());
    return list;
  }

  Operand read_operand() {
    Operand operand;
    if (accept("[")) {
      operand.is_address = true;
      operand.registers = {read_register()};
      while (accept("+")) operand.offset += accept("-") ? -number(take()) : number(take());
      take();
    } else if (accept("{") || accept("(")) {
      while (!accept("}") && !accept(")")) operand.registers.push_back(read_register()), accept(",");
    } else {
      operand.negated = accept("!");
      do operand.registers.push_back(read_register());
      while (accept("|"));
    }
    return operand;
  }

  void read_instruction() {
    Instruction x;
    x.file = tokens[at].file, x.line = tokens[at].line, x.ptx_line = tokens[at].ptx_line;
    if (accept("@")) x.guard_negated = accept("!"), x.guard = read_register();
    std::istringstream parts(x.opcode = take());
    std::getline(parts, x.name, '.');
    for (std::string part; std::getline(parts, part, '.');)
      if (type_named(part).kind) x.types.push_back(type_named(part));
    if (x.name == "call" && peek() != "(") x.operands.emplace_back();  // no results
    while (!accept(";")) {
      if (x.name == "bra" || (x.name == "call" && peek() != "("))
        x.symbol = take();
      else
        x.operands.push_back(read_operand());
      accept(",");
    }
    decode(x);
    function.code.push_back(std::move(x));
  }

  void read_function() {
    function = {}, registers = labels = {}, constants = {}, parameters = {};
    function.results = read_parameters();
    function.name = take();
    function.parameters = read_parameters();
    while (!accept("{")) {
      if (accept(";")) return;  // only a declaration
      if (take() == ".reqntid") function.threads = number(take());
    }
    for (int depth = 1; depth;) {
      if (accept("{"))
        depth++;
      else if (accept("}"))
        depth--;
      else if (accept(";"))
        continue;
      else if (accept(".param"))
        read_parameter();
      else if (accept(".reg") || accept(".pragma"))
        while (take() != ";");
      else if (tokens.at(at + 1).text == ":")
        labels[take()] = function.code.size(), take();
      else
        read_instruction();
    }
    for (Instruction& x : function.code)
      if (x.flow == BRANCH) x.target = labels.at(x.symbol);
    module.functions[function.name] = std::move(function);
  }
};

}  // namespace

Module parse(const std::string& text) {
  Module module;
  Parser(text, module);
  return module;
}
