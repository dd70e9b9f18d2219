#include "hidden_symbols.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <fstream>

namespace rsccl {
namespace {

// Leaves `file` failed if it does not hold that much.
template <typename Item>
std::vector<Item> readItems(std::ifstream& file, uint64_t offset, size_t count) {
  std::vector<Item> items(count);
  file.seekg(static_cast<std::streamoff>(offset))
      .read(reinterpret_cast<char*>(items.data()),
            static_cast<std::streamsize>(count * sizeof(Item)));
  return items;
}

}  // namespace

std::vector<void*> findHiddenFunctions(const void* anchor,
                                       std::span<const std::string_view> names) {
  Dl_info library;
  if (dladdr(anchor, &library) == 0 || library.dli_sname == nullptr) {
    return {};
  }
  std::ifstream file(library.dli_fname, std::ios::binary);
  const auto header = readItems<Elf64_Ehdr>(file, 0, 1)[0];
  const auto sections = readItems<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
  const auto table = std::ranges::find(sections, Elf64_Word{SHT_SYMTAB}, &Elf64_Shdr::sh_type);
  if (!file || table == sections.end() || table->sh_link >= sections.size()) {
    return {};
  }
  const auto& strings = sections[table->sh_link];
  const auto text = readItems<char>(file, strings.sh_offset, strings.sh_size);
  const auto symbols =
      readItems<Elf64_Sym>(file, table->sh_offset, table->sh_size / sizeof(Elf64_Sym));

  std::vector<void*> found(names.size());
  bool isLoadedFile = false;
  for (const auto& symbol : symbols) {
    if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_name >= text.size()) {
      continue;
    }
    const std::string_view name(&text[symbol.st_name]);
    void* address = static_cast<char*>(library.dli_fbase) + symbol.st_value;
    isLoadedFile |= address == anchor && name == library.dli_sname;
    if (const auto wanted = std::ranges::find(names, name); wanted != names.end()) {
      found[wanted - names.begin()] = address;
    }
  }
  const bool hasAll = std::ranges::find(found, nullptr) == found.end();
  return file && isLoadedFile && hasAll ? found : std::vector<void*>();
}

std::vector<void*> findHiddenFunctions(const char* library, const char* anchor,
                                       std::span<const std::string_view> names) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return findHiddenFunctions(handle == nullptr ? nullptr : dlsym(handle, anchor), names);
}

}  // namespace rsccl
